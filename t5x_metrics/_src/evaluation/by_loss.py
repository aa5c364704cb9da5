"""The loss and the model's metrics over a whole data set, counting each example once."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from t5x_metrics._src.base.batches import batch_size, signature, take_rows, to_host
from t5x_metrics._src.base.processes import gather
from t5x_metrics._src.base.timer import WorkTimer
from t5x_metrics._src.base.trees import Batch, PyTree
from t5x_metrics._src.metrics.accumulator import Accumulator
from t5x_metrics._src.metrics.losses import AuxLosses
from t5x_metrics._src.metrics.statistics import Average
from t5x_metrics._src.metrics.trees import Summary, is_metric_obj
from t5x_metrics._src.models.abilities import Abilities
from t5x_metrics._src.models.loss_calls import call_loss, loss_divisor
from t5x_metrics._src.sharding.partitioner import Partitioner
from t5x_metrics._src.sharding.placement import put
from t5x_metrics._src.step.gradients import map_loss_terms, with_loss
from t5x_metrics._src.step.loss_form import LossOutputs, read_loss_form
from t5x_metrics._src.step.state import TrainState
from t5x_metrics._src.step.train_step import target_weights


def eval_step(model: Abilities, state: TrainState, batch: Batch) -> dict[str, Any]:
    """Returns a batch's metrics in a form whose merge does not depend on the batch size."""

    @jax.jit
    def forward(params: PyTree, batch: Batch, mutables: PyTree, step: jax.Array) -> LossOutputs:
        loss, metrics, _ = call_loss(model, params, batch, None, mutables, step=step)
        return LossOutputs(loss, with_loss(metrics, loss), None)

    arguments = state.params, batch, state.flax_mutables, state.step
    metrics, rows = forward(*arguments).metrics, batch_size(batch)
    has_normalizer = loss_divisor(model, batch) is not None
    form = read_loss_form(forward, *arguments, has_normalizer=has_normalizer)
    form.warn_of_doubt(model, "The evaluation's `loss` may depend on its batch size.")
    if form.is_mean:
        count = form.count(*arguments)
        if count is None:
            count = _real_count(model, batch) if form.divides_by_count else jnp.float32(rows)
        metrics = form.weigh_means(metrics, count)
    else:
        count = _real_count(model, batch)
    metrics = map_loss_terms(lambda term: Average(term.total, count), metrics)

    def weigh_by_rows(metric: Any) -> Any:
        return jax.tree.map(lambda x: x * rows, metric) if isinstance(metric, AuxLosses) else metric

    return jax.tree.map(weigh_by_rows, metrics, is_leaf=is_metric_obj)


def _real_count(model: Abilities, batch: Batch) -> jax.Array:
    """What the loss of a whole set is divided by. A constant divisor counts nothing."""
    jaxpr = jax.make_jaxpr(functools.partial(loss_divisor, model))(batch).jaxpr
    used = {id(var) for var in (*jaxpr.outvars, *(v for eq in jaxpr.eqns for v in eq.invars))}
    divisor, weights = loss_divisor(model, batch), target_weights(batch)
    if divisor is not None and any(id(var) in used for var in jaxpr.invars):
        return divisor
    if weights is not None:
        return weights.sum()
    if (
        divisor is not None
        and model.loss_normalizer
        and _grows_with_rows(model.loss_normalizer, batch)
    ):
        return divisor
    return jnp.float32(batch_size(batch))


def _grows_with_rows(normalizer: Callable[[Batch], Any], batch: Batch) -> bool:
    doubled = jax.tree.map(lambda x: jnp.concat([x, x]), batch)
    with jax.ensure_compile_time_eval():
        one, two = normalizer(batch), normalizer(doubled)
        return not isinstance(one, jax.core.Tracer) and bool(one != two)


class _Piece(NamedTuple):
    number: int  # Of the batch that it is from, counting from 1.
    batch: Batch  # On the devices.


class LossEvaluator:
    """Runs `eval_step` over batches of any size.

    Nothing is padded, since a model need not know how to ignore a row. A short batch runs at
    its own size, and rows that the mesh does not divide run one at a time.
    """

    def __init__(self, model: Abilities, partitioner: Partitioner) -> None:
        self._placement = partitioner.placement
        self._step = jax.jit(functools.partial(eval_step, model))
        self._compiled: dict[Any, Any] = {}

    def evaluate(
        self, state: TrainState, batches: Iterable[Batch], on_batch: Callable[[int], None]
    ) -> Summary:
        """Returns the metrics of all processes' batches. `on_batch` gets the rows done so far."""
        acc, timer = None, WorkTimer()
        rows = num_batches = 0
        for piece in self._pieces(batches):
            batch = piece.batch
            if acc is None:
                acc = self._empty(state, batch)
            key = jax.tree.structure(acc), signature(batch)
            if key not in self._compiled:
                timer.stop(acc)
                self._compiled[key] = self._compile(acc, state, batch)
            timer.start()
            previous = acc
            acc = self._compiled[key](acc, state, batch)
            # One batch behind: the device stays busy, and a signal is still answered soon.
            jax.block_until_ready(previous)
            rows += batch_size(batch)
            num_batches = piece.number
            on_batch(rows)
        if acc is None:
            raise ValueError("The evaluation data has no examples. Check its file or split.")
        return acc.compute_values(num_batches, timer.lap(acc).result())

    def tags(self, state: TrainState, batches: Iterable[Batch]) -> list[str]:
        """The tags that `evaluate` will return, found without compiling."""
        first = next(self._pieces(batches), None)
        if first is None:
            return []
        return list(self._empty(state, first.batch).compute_values(duration=1))

    def _empty(self, state: TrainState, batch: Batch) -> Accumulator:
        with self._placement.tracing():
            metrics = jax.eval_shape(self._step, state, batch)
        empty = Accumulator.create(metrics)
        return jax.tree.map(lambda x: put(x, self._placement.replicated), empty)

    def _compile(self, acc: Accumulator, state: TrainState, batch: Batch) -> Any:
        def add(acc: Accumulator, state: TrainState, batch: Batch) -> Accumulator:
            return acc.add(self._step(state, batch))

        with self._placement.tracing():
            jitted = jax.jit(add, out_shardings=self._placement.replicated)
            return jitted.lower(acc, state, batch).compile()

    def _pieces(self, batches: Iterable[Batch]) -> Iterator[_Piece]:
        shard, num_shards = self._placement.data_shard
        ways = self._placement.mesh.shape["data"]
        own = (batch for batch in map(to_host, batches) if batch_size(batch))
        for number in itertools.count(1):
            batch = next(own, None)
            shapes = gather(None if batch is None else signature(batch)[1])
            if not any(shapes):
                return
            if len(set(shapes)) == 1 and batch_size(batch) * num_shards % ways == 0:
                yield _Piece(number, self._placement.shard_batch(batch))
                continue
            # Uneven or empty shards: pool what there is.
            shards = dict(gather((shard, batch))).values()
            for pooled in _concatenate_alike([part for part in shards if part is not None]):
                for placed in self._place_whole(pooled, ways):
                    yield _Piece(number, placed)

    def _place_whole(self, batch: Batch, ways: int) -> Iterator[Batch]:
        def place(start: int, stop: int, sharding: jax.sharding.Sharding) -> Batch:
            return jax.tree.map(lambda x: put(x, sharding), take_rows(batch, start, stop))

        size = batch_size(batch)
        even = size - size % ways
        if even:
            yield place(0, even, self._placement.batch_sharding)
        for row in range(even, size):
            yield place(row, row + 1, self._placement.replicated)


def _concatenate_alike(batches: list[Batch]) -> list[Batch]:
    alike: dict[Any, list[Batch]] = {}
    for batch in batches:
        alike.setdefault(signature(take_rows(batch, 0, 0)), []).append(batch)
    return [jax.tree.map(lambda *parts: np.concatenate(parts), *group) for group in alike.values()]
