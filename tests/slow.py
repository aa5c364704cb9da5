"""Keeps the device busy, to show that the host does not wait for it."""

import jax
import jax.numpy as jnp


def slowly(value, rounds=500):
    """Returns `value`, after long matrix products that the compiler cannot drop."""
    identity = jnp.eye(512) + 0 * jax.lax.stop_gradient(value)
    return jax.lax.fori_loop(0, rounds, lambda _, x: x @ identity, identity)[0, 0] * value


slow_value = jax.jit(slowly)
