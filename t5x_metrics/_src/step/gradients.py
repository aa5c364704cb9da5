"""The gradient of a whole batch, computed one microbatch at a time."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from t5x_metrics._src.base.batches import batch_size, count_examples, map_rows, take_rows
from t5x_metrics._src.base.dtypes import widen_half
from t5x_metrics._src.base.trees import Batch, PyTree, filled_from, matching
from t5x_metrics._src.metrics.losses import AuxLosses, LossTerm
from t5x_metrics._src.metrics.sums import AveragePerStep
from t5x_metrics._src.metrics.trees import is_metric_obj, is_step_metric, merge_parts_of_batch
from t5x_metrics._src.models.abilities import Abilities
from t5x_metrics._src.models.loss_calls import call_loss, loss_divisor
from t5x_metrics._src.step.flops import count_flops, flops_with_gradient
from t5x_metrics._src.step.gradient_noise import GradientNoise, Products
from t5x_metrics._src.step.loss_form import LossOutputs, read_loss_form


class BatchResult(NamedTuple):
    gradients: PyTree  # Float32, and `None` for a frozen parameter.
    objective: jax.Array  # What was differentiated: the normalised loss plus auxiliary losses.
    metrics: dict[str, Any]
    mutables: PyTree
    flops: float  # Of the model's forward and backward pass.
    divides_by_count: bool  # Each of several microbatches divided its loss by a count of its own.
    noise: GradientNoise | None


class _Totals(NamedTuple):
    """Of one microbatch, or of all so far."""

    gradients: PyTree
    objective: jax.Array
    metrics: dict[str, Any]
    mutables: PyTree


class _Microbatches(NamedTuple):
    """Those of one size, stacked along a first axis."""

    indices: jax.Array  # Among all of the batch's.
    parts: Batch
    keys: jax.Array

    def sharded(self, by_row: NamedSharding) -> "_Microbatches":
        def constrain(x: jax.Array) -> jax.Array:
            return jax.lax.with_sharding_constraint(x, by_row) if x.ndim > 1 else x

        return self._replace(parts=jax.tree.map(constrain, self.parts))


def accumulate_gradients(
    model: Abilities,
    params: PyTree,
    mutables: PyTree,
    batch: Batch,
    rng: jax.Array,
    step: jax.Array,
    num_microbatches: int,
    batch_sharding: NamedSharding | None = None,
    param_shardings: PyTree = None,
    *,
    measure_noise: bool = False,
) -> BatchResult:
    """Differentiates `sum(loss) / loss_normalizer(batch) + mean(auxiliary losses)`.

    A loss that is a mean over rows is averaged over the microbatches instead. Where those differ
    by a row, as in an epoch's last batch, each mean is weighed by its rows.
    """
    trained = matching(model.trainable, params)

    @jax.jit  # The model is traced once, for its FLOPs, its shapes and its gradient.
    def forward(
        params: PyTree, part: Batch, mutables: PyTree, key: jax.Array, step: jax.Array
    ) -> LossOutputs:
        loss, metrics, mutables = call_loss(model, params, part, key, mutables, step=step)
        return LossOutputs(loss, with_loss(metrics, loss), mutables)

    rows = batch_size(batch)
    groups = _split(batch, rng, num_microbatches)
    arguments = params, _first_of(groups[0].parts), mutables, groups[0].keys[0], step
    traced = forward.trace(*arguments)
    divisor = safe_divisor(model, batch)

    divides_by_count = False
    mean = None
    if num_microbatches > 1:
        has_normalizer = loss_divisor(model, batch) is not None
        form = read_loss_form(forward, *arguments, has_normalizer=has_normalizer)
        divides_by_count = form.divides_by_count
        if not divides_by_count:
            form.warn_of_doubt(model, "The loss and gradient may depend on the microbatch count.")
            mean = form if form.is_mean else None

    def objective_of(
        trained: PyTree, part: Batch, mutables: PyTree, key: jax.Array, step: jax.Array
    ) -> tuple[jax.Array, LossOutputs]:
        outputs = forward(filled_from(params, trained), part, mutables, key, step)
        parts_in_batch = rows / batch_size(part)
        loss = outputs.loss / (parts_in_batch if mean else divisor)
        objective = loss + _auxiliary_loss(outputs.metrics) / parts_in_batch
        if mean:
            outputs = outputs._replace(
                metrics=mean.weigh_means(outputs.metrics, 1 / parts_in_batch)
            )
        return objective, outputs

    def backward(mutables: PyTree, part: Batch, key: jax.Array) -> _Totals:
        differentiate = jax.value_and_grad(objective_of, has_aux=True)
        (objective, outputs), gradients = differentiate(trained, part, mutables, key, step)
        return _Totals(widen_half(gradients), objective, outputs.metrics, outputs.mutables)

    noise = None
    if num_microbatches == 1:
        if batch_sharding is not None and rows % batch_sharding.mesh.shape["data"]:
            batch = map_rows(lambda x: jax.lax.with_sharding_constraint(x, batch_sharding), batch)
        totals = backward(mutables, batch, rng)
    else:
        if batch_sharding is not None:
            by_row = NamedSharding(batch_sharding.mesh, PartitionSpec(None, *batch_sharding.spec))
            groups = [group.sharded(by_row) for group in groups]
        objective, outputs = jax.eval_shape(objective_of, *arguments)
        start = _Totals(
            gradients=_zeros(jax.eval_shape(widen_half, trained)),
            objective=_zeros(objective),
            metrics=_zeros(jax.eval_shape(merge_parts_of_batch, outputs.metrics, outputs.metrics)),
            mutables=mutables,
        )
        totals, products = _add_microbatches(
            backward, start, groups, matching(model.trainable, param_shardings), measure_noise
        )
        if products is not None:
            count = jax.vmap(functools.partial(_count, model))
            counts = jnp.concat([count(group.parts) for group in groups])
            # Not `divisor`: a constant one is not the sum of its microbatches'.
            whole = counts.sum() if mean or has_normalizer else 1
            noise = GradientNoise.of_step(products, whole, counts, count_examples(batch))

    # By convention the backward pass counts as two forward passes, and recomputation as none.
    flops = 3 * count_flops(traced.jaxpr.jaxpr)
    if model.trainable is not None:
        flops = flops_with_gradient(
            lambda x: forward(filled_from(params, x), *arguments[1:]).loss, trained
        )

    return BatchResult(
        gradients=totals.gradients,
        objective=totals.objective,
        metrics=divide_loss_terms(totals.metrics, divisor),
        mutables=totals.mutables,
        flops=flops * rows / batch_size(arguments[1]),
        divides_by_count=divides_by_count,
        noise=noise,
    )


def _add_microbatches(
    backward: Callable[[PyTree, Batch, jax.Array], _Totals],
    start: _Totals,
    groups: list[_Microbatches],
    param_shardings: PyTree,
    measure_noise: bool,
) -> tuple[_Totals, Products | None]:
    """Scans over each group in turn."""

    def add(
        totals: _Totals, inputs: tuple[jax.Array, Batch, jax.Array]
    ) -> tuple[_Totals, Products | None]:
        index, part, key = inputs
        new = backward(totals.mutables, part, key)
        products = Products.of(new.gradients, totals.gradients) if measure_noise else None
        gradients = jax.tree.map(jnp.add, totals.gradients, new.gradients)
        objective = totals.objective + new.objective
        if param_shardings is not None:
            gradients = jax.lax.with_sharding_constraint(gradients, param_shardings)
        # The zeros that the loop starts from are no identity for a minimum.
        metrics = jax.tree.map(
            lambda alone, merged: jnp.where(index == 0, alone.astype(merged.dtype), merged),
            new.metrics,
            merge_parts_of_batch(totals.metrics, new.metrics),
        )
        return _Totals(gradients, objective, metrics, new.mutables), products

    totals, products = start, []
    for group in groups:
        totals, of_group = jax.lax.scan(add, totals, (group.indices, group.parts, group.keys))
        products.append(of_group)
    return totals, jax.tree.map(lambda *each: jnp.concat(each), *products)


def _count(model: Abilities, part: Batch) -> jax.Array:
    """What a microbatch adds to the divisor of the loss."""
    divisor = loss_divisor(model, part)
    return jnp.float32(batch_size(part)) if divisor is None else divisor


def safe_divisor(model: Abilities, batch: Batch) -> jax.Array:
    """A batch with nothing real in it has a zero loss, and must get a zero gradient."""
    divisor = loss_divisor(model, batch)
    return jnp.ones(()) if divisor is None else jnp.where(divisor == 0, 1, divisor)


def divide_loss_terms(metrics: dict[str, Any], divisor: jax.Array) -> dict[str, Any]:
    return map_loss_terms(lambda term: AveragePerStep(total=term.total / divisor), metrics)


def with_loss(metrics: dict[str, Any], loss: jax.Array) -> dict[str, Any]:
    """Adds `loss`. A model's own per-step `loss` is replaced: it cannot know the divisor."""
    if "loss" in metrics and not is_step_metric(metrics["loss"]):
        return metrics
    return {**metrics, "loss": LossTerm(total=loss)}


def map_loss_terms(function: Callable[[Any], Any], metrics: dict[str, Any]) -> dict[str, Any]:
    def is_term(node: Any) -> bool:
        return isinstance(node, LossTerm)

    def apply(node: Any) -> Any:
        return function(node) if is_term(node) else node

    return jax.tree.map(apply, metrics, is_leaf=is_term)


def _auxiliary_loss(metrics: dict[str, Any]) -> Any:
    found = jax.tree.leaves(metrics, is_leaf=is_metric_obj)
    return sum(metric.compute()[0] for metric in found if isinstance(metric, AuxLosses))


def _zeros(shapes: PyTree) -> PyTree:
    return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), shapes)


def _split(batch: Batch, rng: jax.Array, count: int) -> list[_Microbatches]:
    """Into at most `count` microbatches: those with a row more, if any, and then the others."""
    keys = rng[None] if count == 1 else jax.random.split(rng, count)
    size, larger = divmod(batch_size(batch), count)
    boundary = larger * (size + 1)
    groups = []
    for first, last, part in (
        (0, larger, take_rows(batch, 0, boundary)),
        (larger, count, take_rows(batch, boundary, batch_size(batch))),
    ):
        if batch_size(part):
            parts = jax.tree.map(functools.partial(_deal, count=last - first), part)
            groups.append(_Microbatches(jnp.arange(first, last), parts, keys[first:last]))
    return groups


def _first_of(parts: Batch) -> Batch:
    return jax.tree.map(lambda x: x[0], parts)


def _deal(array: jax.Array, count: int) -> jax.Array:
    """Deals rows out in turn, so that each microbatch has some on every device already."""
    if not array.shape:
        return jnp.broadcast_to(array, count)
    return array.reshape(-1, count, *array.shape[1:]).swapaxes(0, 1)
