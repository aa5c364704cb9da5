"""Merges metrics over a named axis, in a few collectives however many metrics there are."""

import collections
import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import jax.numpy as jnp

from t5x_metrics._src.base.trees import as_array, widen_half
from t5x_metrics._src.metrics import wide
from t5x_metrics._src.metrics.accumulator import Accumulator
from t5x_metrics._src.metrics.clu_internals import merge_parts
from t5x_metrics._src.metrics.layout import not_a_metric
from t5x_metrics._src.metrics.merge_analysis import only_adds
from t5x_metrics._src.metrics.trees import Tree, is_metric_obj, is_step_metric, metric_key


def all_reduce(tree: Tree, axis_name: Hashable) -> Tree:
    """Merges metrics over an axis of `jax.shard_map`, `jax.pmap` or `jax.vmap`.

    The entries along the axis are parts of one batch, and each gets the metrics of the whole.
    State that adds takes one `psum` for each dtype, and all other state one `all_gather`.

    Args:
      tree: any pytree of CLU metrics, Collections and Accumulators. Each entry's Accumulator
        holds its own part of the same steps.
      axis_name: the axis, or a tuple of axes.

    >>> from t5x_metrics import Max
    >>> def largest(values):
    ...     return all_reduce(Max.from_model_output(values), "parts").compute()
    >>> jax.vmap(largest, axis_name="parts")(jnp.array([[1, 7], [3, 5]])).tolist()
    [7.0, 7.0]
    """
    found, structure = jax.tree.flatten_with_path(tree, is_leaf=_is_mergeable)
    keys = [metric_key(path, node) for path, node in found]
    nodes = [_with_array_state(key, node) for key, (_, node) in zip(keys, found, strict=True)]
    sums, others = {}, {}
    for index, node in enumerate(nodes):
        if is_metric_obj(node) and only_adds(node, merge_parts):
            sums[index] = node
        else:
            others[index] = node

    merged = _add_up(axis_name, sums)
    for index, stacked in _packed(functools.partial(_gather, axis_name), others).items():
        merged[index] = _reduce(keys[index], stacked)
    result = jax.tree.unflatten(structure, [merged[index] for index in range(len(nodes))])
    count_once = functools.partial(_count_steps_once, parts=jax.lax.axis_size(axis_name))
    return jax.tree.map(count_once, result, is_leaf=is_step_metric)


def _is_mergeable(node: Any) -> bool:
    return is_metric_obj(node) or isinstance(node, Accumulator)


def _with_array_state(key: str, node: Any) -> Any:
    if not _is_mergeable(node):
        raise not_a_metric(key, node)
    if jax.tree_util.all_leaves([node]):
        raise TypeError(f"Metric {key!r} is no pytree. Decorate it with `@flax.struct.dataclass`.")
    return widen_half(jax.tree.map(as_array, node))


def _add_up(axis_name: Hashable, tree: Tree) -> Tree:
    """Integers are added as floats too, which shows where they wrap."""
    leaves, structure = jax.tree.flatten(tree)
    rough = [wide.roughly(x) if wide.can_wrap(x) else None for x in leaves]
    psum = functools.partial(jax.lax.psum, axis_name=axis_name)
    totals, rough = _packed(psum, (list(map(wide.widened, leaves)), rough))
    return jax.tree.unflatten(structure, map(wide.unless_wrapped, totals, rough))


def _gather(axis_name: Hashable, array: jax.Array) -> jax.Array:
    stacked = array[None]
    for name in reversed(axis_name if isinstance(axis_name, tuple) else (axis_name,)):
        # JAX can mark a result as replicated only along an axis of a mesh, not one of `vmap`.
        to = "invarying" if name in jax.sharding.get_abstract_mesh().manual_axes else "varying"
        if to == "invarying" and name not in jax.typeof(stacked).manual_axis_type.varying:
            stacked = jax.lax.pcast(stacked, name, to="varying")  # JAX 0.12 refuses a constant.
        stacked = jax.lax.all_gather(stacked, name, tiled=True, to=to)
    return stacked


def _packed(collective: Callable[[jax.Array], jax.Array], tree: Tree) -> Tree:
    """Applies a collective to all leaves of one type at once. It may add leading axes."""
    leaves, structure = jax.tree.flatten(tree)
    alike = collections.defaultdict(list)
    for index, leaf in enumerate(leaves):
        # Joined to a leaf that varies along another mesh axis, it would count as varying too.
        alike[leaf.dtype, jax.typeof(leaf).manual_axis_type].append(index)
    for indices in alike.values():
        joined = collective(jnp.concat([leaves[index].ravel() for index in indices]))
        start = 0
        for index in indices:
            leaf = leaves[index]
            part = joined[..., start : start + leaf.size]
            leaves[index] = part.reshape(joined.shape[:-1] + leaf.shape)
            start += leaf.size
    return jax.tree.unflatten(structure, leaves)


def _reduce(key: str, stacked: Any) -> Any:
    if isinstance(stacked, Accumulator):
        return stacked.reduce()
    try:
        # Other libraries' metrics rely on the default rules.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return stacked.reduce()
    except (TypeError, ValueError, NotImplementedError) as error:
        reason = str(error).partition("\n")[0]
        raise ValueError(
            f"Cannot reduce metric {key!r}: {reason} Give it a `merge` in `jax.numpy` that keeps "
            "the shapes and dtypes of its state."
        ) from error


def _count_steps_once(node: Any, parts: int) -> Any:
    """`merge` adds up steps, but all parts of a batch belong to the same ones."""
    if not is_step_metric(node) or getattr(node, "steps", None) is None:
        return node
    return node.replace_steps(node.steps // parts)
