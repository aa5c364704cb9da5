"""Keeps the device busy, to show that the host does not wait for it."""

import jax
import jax.numpy as jnp


def slowly(value, rounds=500):
    """Returns `value`, after long matrix products that the compiler cannot drop."""
    identity = jnp.eye(512) + 0 * jax.lax.stop_gradient(value)
    return jax.lax.fori_loop(0, rounds, lambda _, x: x @ identity, identity)[0, 0] * value


slow_value = jax.jit(slowly)


def assert_does_not_wait(action):
    """Calls `action` with a value of 4 that the device is still computing, and returns that value.

    A host that waits is never ahead of the device. One that does not is ahead once the work is long
    enough, so on a busy machine this tries again with more.
    """
    for rounds in (200, 1000, 5000, 25_000):
        with jax.numpy_dtype_promotion("standard"):
            pending = slow_value(4.0, rounds)
        action(pending)
        if not pending.is_ready():
            return pending
    raise AssertionError("The host waited for the device.")
