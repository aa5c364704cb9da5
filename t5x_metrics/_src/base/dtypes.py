"""Conversions to arrays that neither wrap integers nor sum in half precision."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

Values = ArrayLike | Sequence[Any]


def as_array(values: Values) -> jax.Array:
    """Like `jnp.asarray`, but integers too large for JAX become floats and do not wrap."""
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(values)):
        return jnp.asarray(values)
    host = np.asarray(values)
    return jnp.asarray(host.astype(float) if is_too_wide(host) else host)


def is_too_wide(value: Any) -> bool:
    """Whether `value` is a host integer that would change on its way to a device."""
    if not isinstance(value, int | np.ndarray | np.generic):
        return False
    host = np.asarray(value)
    narrow = jax.dtypes.canonicalize_dtype(host.dtype)
    return host.dtype.kind in "iu" and bool((host.astype(narrow) != host).any())


def as_float(values: Values) -> jax.Array:
    """Returns `values` as float32, or as float64 where they already are."""
    array = as_array(values)
    return array if array.dtype == jnp.float64 else array.astype(jnp.float32)


def widen_half(tree: Any) -> Any:
    """Casts every float leaf narrower than 32 bits to float32."""

    def widen(leaf: Any) -> Any:
        dtype = getattr(leaf, "dtype", np.dtype(float))
        is_half = jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4
        return leaf.astype(jnp.float32) if is_half else leaf

    return jax.tree.map(widen, tree)
