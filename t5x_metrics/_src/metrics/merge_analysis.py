"""Finds out, by tracing a metric's `merge`, which parts of its state simply add.

If the form of JAX's traces changed, sums would lose their exactness without an error, so
tests/metrics/test_internals.py looks for that.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import core

# The inputs whose sum a variable is, or None if it is anything else.
_Terms = tuple[int, ...] | None
Merge = Callable[[Any, Any], Any]


def merge_steps(a: Any, b: Any) -> Any:
    return a.merge(b)


def merge_leaves(
    treedef: Any, a: Sequence[Any], b: Sequence[Any], merge: Merge = merge_steps
) -> Any:
    # Other libraries' metrics rely on the default rules.
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return merge(treedef.unflatten(a), treedef.unflatten(b))


def only_adds(metric: Any, merge: Merge = merge_steps) -> bool:
    """Whether all of a metric's state merges as `a + b`."""
    leaves, treedef = jax.tree.flatten(metric)
    types = tuple(jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)) for x in leaves)
    try:
        return all(adds for _, adds in analyse_merge(treedef, types, merge))
    except Exception:  # A merge that cannot be traced, as of collected values, may raise anything.
        return False


@functools.lru_cache(maxsize=1024)
def analyse_merge(
    treedef: Any, leaves: tuple[jax.ShapeDtypeStruct, ...], merge: Merge = merge_steps
) -> tuple[tuple[jax.ShapeDtypeStruct, bool], ...]:
    """Returns, for each leaf of a metric, its type after merging and whether it is `a + b`."""
    trace = jax.make_jaxpr(functools.partial(merge_leaves, treedef, merge=merge), return_shape=True)
    with jax.disable_jit(False):
        jaxpr, merged = trace(leaves, leaves)
    after = jax.tree.leaves(merged)
    if [leaf.shape for leaf in after] != [leaf.shape for leaf in leaves]:
        raise ValueError("its state changes shape when it merges.")
    count = len(leaves)
    sums = _follow_sums(jaxpr.jaxpr, [(i,) for i in range(2 * count)])
    return tuple((after[i], sums[i] == (i, count + i)) for i in range(count))


def _follow_sums(jaxpr: Any, inputs: Sequence[_Terms]) -> list[_Terms]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> _Terms:
        if isinstance(var, core.Literal):  # Python's `sum` starts from a zero.
            return () if jnp.ndim(var.val) == 0 and var.val == 0 else None
        return known.get(var)

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, [read(var) for var in equation.invars]
        result = equation.outvars[0] if equation.outvars else None
        if name == "jit" and equation.params["name"] == "add_checked":
            name = "add"  # Of wide.py. Whoever adds in its place must mark an overflow too.
        if name == "jit":
            results = _follow_sums(equation.params["jaxpr"].jaxpr, operands)
            known.update(zip(equation.outvars, results, strict=True))
        elif name == "add" and None not in operands:
            known[result] = tuple(sorted(term for terms in operands for term in terms or ()))
        elif name == "copy" or (name == "convert_element_type" and _keeps_value(equation)):
            known[result] = operands[0]
    return [read(var) for var in jaxpr.outvars]


def _keeps_value(conversion: Any) -> bool:
    old, new = conversion.invars[0].aval.dtype, conversion.outvars[0].aval.dtype
    return jnp.issubdtype(new, jnp.floating) or (
        jnp.issubdtype(new, jnp.integer) and jnp.issubdtype(old, jnp.integer)
    )
