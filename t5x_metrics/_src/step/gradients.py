"""The gradient of a whole batch, computed one microbatch at a time."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from t5x_metrics._src.base.dtypes import widen_half
from t5x_metrics._src.base.trees import Batch, PyTree
from t5x_metrics._src.metrics.losses import AuxLosses, LossTerm
from t5x_metrics._src.metrics.sums import AveragePerStep
from t5x_metrics._src.metrics.trees import is_metric_obj, is_step_metric, merge_parts_of_batch
from t5x_metrics._src.models.abilities import Abilities
from t5x_metrics._src.models.loss_calls import call_loss, loss_divisor
from t5x_metrics._src.step.flops import count_flops
from t5x_metrics._src.step.own_divisor import Source, trace_sources


class BatchResult(NamedTuple):
    gradients: PyTree  # Float32.
    objective: jax.Array  # What was differentiated: the normalised loss plus auxiliary losses.
    metrics: dict[str, Any]
    mutables: PyTree
    flops: float  # Of the model's forward and backward pass.
    normalises_itself: bool  # The model divides its loss by a count from its own microbatch.


def accumulate_gradients(
    model: Abilities,
    params: PyTree,
    mutables: PyTree,
    batch: Batch,
    rng: jax.Array,
    num_microbatches: int,
    batch_sharding: NamedSharding | None = None,
    param_shardings: PyTree = None,
) -> BatchResult:
    """Differentiates `sum(loss) / loss_normalizer(batch) + mean(auxiliary losses)`."""
    divisor = safe_divisor(model, batch)

    @jax.jit  # The model is traced once, for its FLOPs, its shapes and its gradient.
    def forward(params: PyTree, mutables: PyTree, part: Batch, key: Any, divisor: Any) -> Any:
        loss, metrics, mutables = call_loss(model, params, part, key, mutables)
        objective = loss / divisor + _auxiliary_loss(metrics) / num_microbatches
        return objective, (loss, with_loss(metrics, loss), mutables)

    def backward(mutables: PyTree, part: Batch, key: jax.Array) -> Any:
        differentiate = jax.value_and_grad(forward, has_aux=True)
        (objective, (_, metrics, mutables)), grads = differentiate(
            params, mutables, part, key, divisor
        )
        return (widen_half(grads), objective), metrics, mutables

    keys = rng[None] if num_microbatches == 1 else jax.random.split(rng, num_microbatches)
    parts = jax.tree.map(functools.partial(_split, count=num_microbatches), batch)
    first = jax.tree.map(lambda x: x[0], parts)
    traced = forward.trace(params, mutables, first, keys[0], divisor)
    if num_microbatches == 1:
        sums, metrics, mutables = backward(mutables, batch, keys[0])
    else:
        objective, (_, one, _) = traced.out_info
        gradients = jax.eval_shape(widen_half, params)
        shapes = (gradients, objective), jax.eval_shape(merge_parts_of_batch, one, one)

        def add_microbatch(carry: Any, inputs: Any) -> Any:
            (sums, merged, mutables), (index, part, key) = carry, inputs
            new_sums, metrics, mutables = backward(mutables, part, key)
            gradients, objective = jax.tree.map(jnp.add, sums, new_sums)
            if param_shardings is not None:
                gradients = jax.lax.with_sharding_constraint(gradients, param_shardings)
            # The zeros that the loop starts from are no identity for a minimum.
            merged = jax.tree.map(
                lambda alone, both: jnp.where(index == 0, alone.astype(both.dtype), both),
                metrics,
                merge_parts_of_batch(merged, metrics),
            )
            return ((gradients, objective), merged, mutables), None

        if batch_sharding is not None:
            by_row = NamedSharding(batch_sharding.mesh, PartitionSpec(None, *batch_sharding.spec))
            parts = jax.lax.with_sharding_constraint(parts, by_row)
        zeros = jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)
        inputs = jnp.arange(num_microbatches), parts, keys
        (sums, metrics, mutables), _ = jax.lax.scan(add_microbatch, (*zeros, mutables), inputs)

    # By convention the backward pass counts as two forward passes, and recomputation as none.
    flops = 3 * num_microbatches * count_flops(traced.jaxpr.jaxpr)
    kinds = Source(params=True), Source(), Source(batch=True), Source(), Source()
    arguments = params, mutables, first, keys[0], divisor
    sources = [k for k, tree in zip(kinds, arguments, strict=True) for _ in jax.tree.leaves(tree)]
    _, loss, *_ = trace_sources(traced.jaxpr.jaxpr, sources)
    metrics = divide_loss_terms(metrics, divisor)
    return BatchResult(sums[0], sums[1], metrics, mutables, flops, loss.divided)


def safe_divisor(model: Abilities, batch: Batch) -> jax.Array:
    """A batch with nothing real in it has a zero loss, and must get a zero gradient."""
    divisor = loss_divisor(model, batch)
    return jnp.ones(()) if divisor is None else jnp.where(divisor == 0, 1, divisor)


def divide_loss_terms(metrics: dict[str, Any], divisor: jax.Array) -> dict[str, Any]:
    return map_loss_terms(lambda m: AveragePerStep(total=m.total / divisor), metrics)


def with_loss(metrics: dict[str, Any], loss: jax.Array) -> dict[str, Any]:
    """Adds `loss`. A model's own per-step `loss` is replaced: it cannot know the divisor."""
    if "loss" in metrics and not is_step_metric(metrics["loss"]):
        return metrics
    return {**metrics, "loss": LossTerm(total=loss)}


def map_loss_terms(function: Any, metrics: dict[str, Any]) -> dict[str, Any]:
    def is_term(node: Any) -> bool:
        return isinstance(node, LossTerm)

    return jax.tree.map(lambda m: function(m) if is_term(m) else m, metrics, is_leaf=is_term)


def _auxiliary_loss(metrics: dict[str, Any]) -> Any:
    found = jax.tree.leaves(metrics, is_leaf=is_metric_obj)
    return sum(metric.compute()[0] for metric in found if isinstance(metric, AuxLosses))


def _split(array: jax.Array, count: int) -> jax.Array:
    """Deals rows out in turn, so that each microbatch has some on every device already."""
    return array.reshape(-1, count, *array.shape[1:]).swapaxes(0, 1)
