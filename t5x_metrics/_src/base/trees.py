"""Pytrees, and the names of their leaves."""

import re
from collections.abc import Callable, Container
from typing import Any

import jax

PyTree = Any
Batch = Any  # A pytree of arrays, usually a dict, whose first axis runs over examples.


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
