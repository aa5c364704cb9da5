"""Pytrees, and the names of their leaves."""

from collections.abc import Callable
from typing import Any

import jax

PyTree = Any
Batch = Any  # A pytree of arrays, usually a dict, whose first axis runs over examples.


def key_name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def by_name(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    return {key_name(path): x for path, x in jax.tree.leaves_with_path(tree, is_leaf=is_leaf)}
