"""Sums wider than 32 bits, built from 32-bit arithmetic."""

import jax
import jax.numpy as jnp
import numpy as np

from t5x_metrics._src.metrics.integers import is_marked

_MARK = np.uint32(2**31)  # The high limb of a sum with a marked term.


def add_compensated(
    high: jax.Array, low: jax.Array, value: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Adds `value` to the number `high + low`, keeping in `low` what `high` rounds away."""
    total = high + value
    taken = total - high
    low = low + ((high - (total - taken)) + (value - taken))
    # Moving the excess back keeps `low` small, so its own rounding stays negligible.
    high = total + low
    low = low - (high - total)
    # The error of an infinite sum is NaN, which would turn the sum itself into NaN.
    finite = jnp.isfinite(total)
    return jnp.where(finite, high, total), jnp.where(finite, low, 0)


def add_pairs(a: jax.Array, b: jax.Array) -> jax.Array:
    """Adds two numbers that are each a high and a low part, along the first axis."""
    return jnp.stack(add_compensated(a[0], a[1] + b[1], b[0]))


def to_limbs(values: jax.Array) -> jax.Array:
    """Splits `[n]` integers into `[2, n]` uint32: the high and low halves of an int64."""
    high = values >> 32 if values.dtype.itemsize == 8 else jnp.where(values < 0, -1, 0)
    high = jnp.where(is_marked(values), _MARK, high.astype(jnp.uint32))
    return jnp.stack([high, values.astype(jnp.uint32)])


def host_to_limbs(values: np.ndarray) -> np.ndarray:
    wide = values.astype(np.int64).ravel()
    return np.stack([wide >> 32, wide]).astype(np.uint32)


def add_limbs(a: jax.Array, b: jax.Array) -> jax.Array:
    low = a[1] + b[1]
    high = a[0] + b[0] + (low < a[1]).astype(jnp.uint32)
    return jnp.stack([jnp.where((a[0] == _MARK) | (b[0] == _MARK), _MARK, high), low])


def has_overflowed(integers: np.ndarray) -> bool:
    """Whether a term of any of these sums from `host_from_limbs` had passed its 32 bits."""
    return bool(((integers >> 32).astype(np.uint32) == _MARK).any())


def is_less(a: jax.Array, b: jax.Array) -> jax.Array:
    """Compares two counts, which are never negative."""
    return jnp.where(a[0] == b[0], a[1] < b[1], a[0] < b[0])[None]


def host_from_limbs(limbs: np.ndarray) -> np.ndarray:
    return (limbs[0].astype(np.int64) << 32) | limbs[1].astype(np.int64)


def narrow_limbs(limbs: jax.Array, dtype: np.dtype) -> jax.Array:
    """Returns the integers as `dtype`, wrapping as that type's own addition would."""
    if dtype.itemsize < 8:
        return limbs[1].astype(dtype)
    return (limbs[0].astype(dtype) << 32) | limbs[1].astype(dtype)
