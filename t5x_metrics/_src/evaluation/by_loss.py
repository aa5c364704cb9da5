"""The loss and the model's metrics over a whole data set, counting each example once."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from t5x_metrics._src.base.batches import batch_size, map_rows, signature, take_rows, to_host
from t5x_metrics._src.base.processes import gather
from t5x_metrics._src.base.timer import WorkTimer
from t5x_metrics._src.base.trees import Batch, PyTree
from t5x_metrics._src.metrics.accumulator import Accumulator
from t5x_metrics._src.metrics.collecting import (
    Collecting,
    compute_collected,
    require_compute,
    split_collecting,
)
from t5x_metrics._src.metrics.losses import AuxLosses
from t5x_metrics._src.metrics.moving_average import without_decay
from t5x_metrics._src.metrics.statistics import Average
from t5x_metrics._src.metrics.trees import Summary, flatten_values, is_metric_obj
from t5x_metrics._src.models.abilities import Abilities
from t5x_metrics._src.models.loss_calls import call_loss, loss_divisor
from t5x_metrics._src.sharding.partitioner import Partitioner
from t5x_metrics._src.sharding.placement import put
from t5x_metrics._src.step.gradients import map_loss_terms, with_loss
from t5x_metrics._src.step.loss_form import LossOutputs, read_loss_form
from t5x_metrics._src.step.state import TrainState
from t5x_metrics._src.step.train_step import target_weights

_EVALUATION_KEY = 2**32 - 1  # Of the seed. The parameters and the training steps have the first.
_MeanLoss = Average.with_direction("lower")


def eval_step(model: Abilities, state: TrainState, batch: Batch, rng: jax.Array) -> dict[str, Any]:
    """Returns a batch's metrics in a form whose merge does not depend on the batch size."""

    @jax.jit
    def forward(params: PyTree, batch: Batch, mutables: PyTree, offered: PyTree) -> LossOutputs:
        loss, metrics, _ = call_loss(model, params, batch, None, mutables, **offered)
        return LossOutputs(loss, with_loss(metrics, loss), None)

    offered = {"step": state.step, "rng": rng} if model.eval_fn else {"step": state.step}
    arguments = state.params, batch, state.flax_mutables, offered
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
    metrics = map_loss_terms(lambda term: _MeanLoss(term.total, count), metrics)

    def weigh_by_rows(metric: Any) -> Any:
        return jax.tree.map(lambda x: x * rows, metric) if isinstance(metric, AuxLosses) else metric

    return without_decay(jax.tree.map(weigh_by_rows, metrics, is_leaf=is_metric_obj))


def _real_count(model: Abilities, batch: Batch) -> jax.Array:
    """What the loss of a whole set is divided by.

    A constant divisor counts nothing. Nor does a scalar of the batch, which each part repeats.
    """
    jaxpr = jax.make_jaxpr(functools.partial(loss_divisor, model))(batch).jaxpr
    used = {id(var) for var in (*jaxpr.outvars, *(v for eq in jaxpr.eqns for v in eq.invars))}
    divisor, weights = loss_divisor(model, batch), target_weights(batch)
    if divisor is not None and any(id(var) in used for var in jaxpr.invars if var.aval.shape):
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
    doubled = map_rows(lambda x: jnp.concat([x, x]), batch)
    with jax.ensure_compile_time_eval():
        one, two = normalizer(batch), normalizer(doubled)
        return not isinstance(one, jax.core.Tracer) and bool(one != two)


_Arguments = tuple[TrainState, Batch, jax.Array]  # The last says which piece the batch is.


class _Piece(NamedTuple):
    number: int  # Of the batch that it is from, counting from 1.
    part: int  # Of that batch, counting from 0.
    batch: Batch  # On the devices.


class LossEvaluator:
    """Runs `eval_step` over batches of any size.

    Nothing is padded, since a model need not know how to ignore a row. A short batch runs at
    its own size, and rows that the mesh does not divide run one at a time.
    """

    def __init__(self, model: Abilities, partitioner: Partitioner, seed: int) -> None:
        def step(state: TrainState, batch: Batch, place: jax.Array) -> tuple[Any, Collecting]:
            rng = jax.random.PRNGKey(seed)
            for number in (jnp.uint32(_EVALUATION_KEY), *place):
                rng = jax.random.fold_in(rng, number)
            return split_collecting(eval_step(model, state, batch, rng))

        self._placement = partitioner.placement
        self.training_batch: dict[str, float] | None = None
        self._step = jax.jit(step)
        self._compiled: dict[Any, Any] = {}

    def evaluate(
        self, state: TrainState, batches: Iterable[Batch], on_batch: Callable[[int], None]
    ) -> Summary:
        """Returns the metrics of all processes' batches. `on_batch` gets the rows done so far."""
        acc, timer = None, WorkTimer()
        collected: list[Collecting] = []
        rows = num_batches = 0
        for piece in self._pieces(batches):
            arguments = self._arguments(state, piece)
            if acc is None:
                acc, _ = self._empty(arguments)
            key = jax.tree.structure(acc), signature(piece.batch)
            if key not in self._compiled:
                timer.stop(acc)
                self._compiled[key] = self._compile(acc, arguments)
            timer.start()
            previous = acc
            acc, collecting = self._compiled[key](acc, arguments)
            # One batch behind: the device stays busy, and a signal is still answered soon.
            jax.block_until_ready(previous)
            collected[-1:] = [*jax.device_get(collected[-1:]), collecting]
            rows += batch_size(piece.batch)
            num_batches = piece.number
            on_batch(rows)
        if acc is None:
            raise ValueError("The evaluation data has no examples. Check its file or split.")
        values = acc.compute_values(num_batches, timer.lap(acc).result())
        return flatten_values({"": values, **compute_collected(jax.device_get(collected))})

    def tags(self, state: TrainState, batches: Iterable[Batch]) -> list[str] | None:
        """The tags that `evaluate` will return, or `None` if only running it can tell."""
        first = next(self._pieces(batches), None)
        if first is None:
            return []
        empty, collecting = self._empty(self._arguments(state, first))
        return None if collecting else list(empty.compute_values(duration=1))

    def metrics(self, state: TrainState, batches: Iterable[Batch]) -> Any:
        """The shapes of the metrics that `evaluate` will compute."""
        first = next(self._pieces(batches), None)
        if first is None:
            return {}
        with self._placement.tracing():
            return jax.eval_shape(self._step, *self._arguments(state, first))[0]

    def _arguments(self, state: TrainState, piece: _Piece) -> _Arguments:
        place = np.array([piece.number, piece.part], np.uint32)
        return state, piece.batch, put(place, self._placement.replicated)

    def _empty(self, arguments: _Arguments) -> tuple[Accumulator, Collecting]:
        with self._placement.tracing():
            metrics, collecting = jax.eval_shape(self._step, *arguments)
        require_compute(collecting)
        empty = Accumulator.create(metrics)
        return jax.tree.map(lambda x: put(x, self._placement.replicated), empty), collecting

    def _compile(self, acc: Accumulator, arguments: _Arguments) -> Any:
        def add(acc: Accumulator, arguments: _Arguments) -> tuple[Accumulator, Collecting]:
            metrics, collecting = self._step(*arguments)
            return acc.add(metrics), collecting

        # Replicated, so that every process collects the rows of all.
        with self._placement.tracing():
            jitted = jax.jit(add, out_shardings=self._placement.replicated)
            return jitted.lower(acc, arguments).compile()

    def _pieces(self, batches: Iterable[Batch]) -> Iterator[_Piece]:
        shard, num_shards = self._placement.data_shard
        ways = self._placement.mesh.shape["data"]
        own = (batch for batch in map(to_host, batches) if batch_size(batch))
        for number in itertools.count(1):
            batch = next(own, None)
            shapes = gather(None if batch is None else (signature(batch)[1], _scalars(batch)))
            if not any(shapes):
                return
            if len(set(shapes)) == 1 and batch_size(batch) * num_shards % ways == 0:
                yield _Piece(number, 0, self._placement.shard_batch(batch))
                continue
            # Uneven or empty shards, or ones with different scalars: pool what there is.
            shards = dict(gather((shard, batch))).values()
            pools = _concatenate_alike([part for part in shards if part is not None])
            parts = (part for pool in pools for part in self._place_whole(pool, ways))
            for index, part in enumerate(parts):
                yield _Piece(number, index, part)

    def _place_whole(self, batch: Batch, ways: int) -> Iterator[Batch]:
        def place(start: int, stop: int, sharding: jax.sharding.Sharding) -> Batch:
            part, replicated = take_rows(batch, start, stop), self._placement.replicated
            return jax.tree.map(lambda x: put(x, sharding if x.shape else replicated), part)

        size = batch_size(batch)
        even = size - size % ways
        if even:
            yield place(0, even, self._placement.batch_sharding)
        for row in range(even, size):
            yield place(row, row + 1, self._placement.replicated)


def _scalars(batch: Batch) -> tuple[bytes, ...]:
    return tuple(leaf.tobytes() for leaf in jax.tree.leaves(batch) if not leaf.shape)


def _concatenate_alike(batches: list[Batch]) -> list[Batch]:
    def join(*leaves: np.ndarray) -> np.ndarray:
        return np.concatenate(leaves) if leaves[0].shape else leaves[0]

    alike: dict[Any, list[Batch]] = {}
    for batch in batches:
        alike.setdefault((signature(take_rows(batch, 0, 0)), _scalars(batch)), []).append(batch)
    return [jax.tree.map(join, *group) for group in alike.values()]
