"""Pytrees of arrays: the names, types and shapes of their leaves."""

import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

PyTree = Any
Batch = Any  # A pytree of arrays, usually a dict, whose first axis runs over examples.
Values = ArrayLike | Sequence[Any]
_MOST_SHOWN = 3


def key_name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_name(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    return {key_name(path): x for path, x in jax.tree.leaves_with_path(tree, is_leaf=is_leaf)}


def matching(pattern: str | None, tree: PyTree) -> PyTree:
    """Puts `None` for each leaf in whose name `pattern` is not found. No pattern keeps them all."""
    if pattern is None:
        return tree
    return jax.tree.map_with_path(
        lambda path, leaf: leaf if re.search(pattern, key_name(path)) else None, tree
    )


def without(names: Container[str], tree: PyTree) -> PyTree:
    """Puts `None` for each leaf that has one of the names."""
    return jax.tree.map_with_path(lambda path, x: None if key_name(path) in names else x, tree)


def filled_from(whole: PyTree, part: PyTree) -> PyTree:
    """Returns `part` with what `whole` has in the place of each `None`."""
    return jax.tree.map(
        lambda own, other: other if own is None else own, part, whole, is_leaf=lambda x: x is None
    )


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


def check_same_arrays(
    found: Mapping[str, object], needed: Mapping[str, object], where: str
) -> None:
    """Raises, with the first few differences, unless two descriptions by name agree."""

    def parameters_first(name: str) -> tuple[bool, str]:
        return not name.startswith("params"), name

    differences = [
        f"  {name}: {found.get(name, 'absent')} there, {needed.get(name, 'absent')} here"
        for name in sorted({*found, *needed}, key=parameters_first)
        if found.get(name) != needed.get(name)
    ]
    if not differences:
        return
    lines = [where, *differences[:_MOST_SHOWN]]
    if len(differences) > _MOST_SHOWN:
        lines.append(f"  and {len(differences) - _MOST_SHOWN} more")
    raise ValueError("\n".join(lines))
