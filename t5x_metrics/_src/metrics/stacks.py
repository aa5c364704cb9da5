"""State that is stacked along leading axes, as by `jax.vmap`. Each entry is a metric of its own."""

from collections.abc import Callable, Sequence
from typing import Any

import clu.values
import jax
import jax.numpy as jnp
import numpy as np


def shape_of(leaf: Any) -> tuple[int, ...]:
    return getattr(leaf, "shape", ())


def over_leading_axes(function: Callable[..., Any], count: int) -> Callable[..., Any]:
    """Maps a function of single entries over `count` axes of a stack."""
    for _ in range(count):
        function = jax.vmap(function)
    return function


def along_leading_axes(array: Any, like: Any) -> Any:
    """Lines one number an entry up with the entries of `like`, where each of those is an array."""
    shape, wider = shape_of(array), shape_of(like)
    if not shape or shape != wider[: len(shape)]:
        return array
    return array.reshape(shape + (1,) * (len(wider) - len(shape)))


def match_shapes(name: str, mine: Any, theirs: Any, start: float) -> tuple[Any, Any]:
    """Returns two leaves that are about to merge, in one shape.

    Only state that is still at its `start` may gain axes, because `empty()` cannot know them.
    Anything else would be counted once in every entry.
    """
    my_shape, their_shape = jnp.shape(mine), jnp.shape(theirs)
    if my_shape == their_shape:
        return mine, theirs
    error = unlike_shapes(name, my_shape, their_shape)
    if len(my_shape) < len(their_shape):
        return _spread(mine, start, their_shape, error), theirs
    if len(their_shape) < len(my_shape):
        return mine, _spread(theirs, start, my_shape, error)
    raise error


def unlike_shapes(name: str, mine: tuple[int, ...], theirs: tuple[int, ...]) -> ValueError:
    return ValueError(  # It starts as CLU's does.
        f"Expected same shape to merge `{name}`, not {mine} and {theirs}. If one side is stacked, "
        "call its `reduce()`, or stack the other alike, as with `jax.vmap(cls.empty, axis_size=n)`."
    )


def holds_only(leaf: Any, start: Any) -> bool:
    """False for a traced leaf, whose value is unknown."""
    return not isinstance(leaf, jax.core.Tracer) and bool((np.asarray(leaf) == start).all())


def _spread(leaf: Any, start: float, shape: tuple[int, ...], error: ValueError) -> jax.Array:
    if holds_only(leaf, start):
        return jnp.full_like(leaf, start, shape=shape)
    # Only a float scalar can have come from `empty()`.
    if not isinstance(leaf, jax.core.Tracer) or leaf.shape or leaf.dtype.kind in "biu":
        raise error
    return jnp.broadcast_to(raise_if(leaf != start, leaf, error), shape)


def raise_if(condition: Any, array: Any, error: Exception) -> Any:
    """Returns `array`. Compiled code calls the host only to raise, and JAX then wraps the error."""

    def check(is_bad: Any) -> np.ndarray:
        if np.any(np.asarray(is_bad)):
            raise error
        return np.zeros(np.shape(is_bad), bool)

    def on_host(is_bad: jax.Array) -> jax.Array:
        result = jax.ShapeDtypeStruct((), bool)
        return is_bad & jax.pure_callback(check, result, is_bad, vmap_method="expand_dims")

    if not isinstance(condition, jax.core.Tracer):
        check(condition.any() if isinstance(condition, jax.Array) else condition)
        return array
    is_bad = jnp.any(condition)
    # The result must depend on the call, or the compiler would drop it.
    never = jax.lax.cond(is_bad, on_host, lambda is_bad: is_bad, is_bad)
    return jnp.where(never, jnp.zeros_like(array), array)


def stack_values(entries: Sequence[Any], stack: tuple[int, ...]) -> Any:
    """Joins the values of a stack's entries, given in row-major order, as `jax.vmap` would.

    What is no number, such as a text or a histogram, becomes nested lists.
    """

    def join(*leaves: Any) -> Any:
        if all(leaf is None for leaf in leaves):
            return None
        if all(isinstance(leaf, clu.values.Scalar) for leaf in leaves):
            return clu.values.Scalar(stack_values([leaf.value for leaf in leaves], stack))
        if all(
            isinstance(leaf, np.ndarray | np.number | np.bool_ | int | float) for leaf in leaves
        ):
            return np.stack(leaves).reshape(stack + np.shape(leaves[0]))
        return np.fromiter(leaves, object).reshape(stack).tolist()

    if not stack:
        return entries[0]
    if all(type(entry) is dict for entry in entries):  # An entry with no data may lack a part.
        keys = dict.fromkeys(key for entry in entries for key in entry)
        return {key: stack_values([entry.get(key) for entry in entries], stack) for key in keys}
    return jax.tree.map(join, *entries, is_leaf=lambda node: node is None)
