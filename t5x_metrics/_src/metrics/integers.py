"""Integer state that cannot wrap unnoticed.

Compiled code cannot widen a sum, and to check it there would make the step wait. So a sum that has
left its type's range becomes a mark, which spreads as NaN does. Reading it is an error.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from t5x_metrics._src.base.trees import as_array, is_too_wide, widen_half

REMEDY = "Give it floats, which cannot wrap, or add each step's total to an `Accumulator`."
_INSET = 7919


def can_wrap(leaf: Any) -> bool:
    """Whether it is an array of integers with at most 32 bits."""
    dtype = getattr(leaf, "dtype", None)
    return dtype is not None and dtype.kind in "biu" and dtype.itemsize <= 4


def is_marked(leaf: Any) -> Any:
    return leaf == _mark(leaf.dtype) if can_wrap(leaf) and leaf.dtype.itemsize == 4 else False


def _mark(dtype: np.dtype) -> Any:
    """Near an end of the range, but not on it, since the ends are common as true values."""
    limits = np.iinfo(dtype)
    return dtype.type(limits.min + _INSET if limits.min else limits.max - _INSET)


def roughly(leaf: Any) -> Any:
    """As floats, which do not wrap. The mark becomes NaN."""
    return jnp.where(is_marked(leaf), jnp.nan, jnp.asarray(leaf).astype(jnp.float32))


def unless_wrapped(total: jax.Array, rough: Any) -> jax.Array:
    """Marks a sum of integers where it is far from the same sum in floats."""
    if not can_wrap(total):
        return total
    is_close = jnp.abs(total.astype(rough.dtype) - rough) < 2.0**31
    return jnp.where(is_close, total, _mark(total.dtype))


def widened(leaf: Any) -> Any:
    """Gives a leaf the 32 bits in which it is added."""
    if can_wrap(leaf) and leaf.dtype.itemsize < 4:
        return leaf.astype(np.int32)
    return widen_half(leaf)


def add(a: Any, b: Any) -> Any:
    """`a + b`, which is exact for integers, or else marked."""
    if not any(isinstance(x, jax.Array) for x in (a, b)):
        return _add_on_host(widened(a), widened(b))
    a, b = (as_array(x) if is_too_wide(x) else x for x in (a, b))
    return add_checked(a, b) if can_wrap(a) or can_wrap(b) else widened(a) + widened(b)


@jax.jit  # So that merge_analysis.py finds it in a trace.
def add_checked(a: jax.Array, b: jax.Array) -> jax.Array:
    total = widened(a) + widened(b)
    if jnp.issubdtype(total.dtype, jnp.inexact):
        return jnp.where(is_marked(a) | is_marked(b), jnp.nan, total)
    return unless_wrapped(total, roughly(a) + roughly(b))


def _add_on_host(a: Any, b: Any) -> Any:
    if not (can_wrap(a) or can_wrap(b)):
        return a + b
    if np.any(is_marked(a)) or np.any(is_marked(b)):
        return add(as_array(a), as_array(b))
    total = np.add(*(x.astype(np.int64) if can_wrap(x) else x for x in (a, b)))
    narrow = total.astype(np.result_type(a, b))
    if np.array_equal(narrow, total) and not np.any(is_marked(narrow)):
        return narrow
    # No int64, which `jax.jit` would wrap in silence.
    return total.astype(np.float64) if total.ndim else total.item()
