"""Runs a model's predict and score methods over an enumerated dataset, as seqio asks."""

import inspect
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import jax
import numpy as np
import seqio
import tensorflow as tf

from t5x_metrics._src.base.console import progress
from t5x_metrics._src.evaluation.shapes import (
    Widths,
    plan_batches,
    real_lengths,
    resize,
    rows_that_fit,
)
from t5x_metrics._src.interop.seqio import registry
from t5x_metrics._src.sharding.partitioner import Partitioner
from t5x_metrics._src.sharding.placement import put
from t5x_metrics._src.step.state import TrainState

_logger = logging.getLogger(__name__)
OutputType: TypeAlias = seqio.metrics.ModelOutputType
METHODS = {
    OutputType.PREDICTION: "predict_batch",
    OutputType.PREDICTION_WITH_AUX: "predict_batch_with_aux",
    OutputType.SCORE: "score_batch",
    OutputType.SCORE_WITH_INTERMEDIATES: "score_batch",
}
_BATCHES_IN_A_CHUNK = 256
_Features = dict[str, np.ndarray]


class Inference:
    """One of a model's methods, compiled for one batch size. Every process gets all outputs."""

    def __init__(
        self,
        model: Any,
        kind: OutputType,
        partitioner: Partitioner,
        batch_size: int,
        decode_length: int | None,
    ) -> None:
        method = getattr(model, METHODS[kind], None)
        taken = inspect.signature(method).parameters if method else {}
        needs_intermediates = kind is OutputType.SCORE_WITH_INTERMEDIATES
        if method is None or (needs_intermediates and "return_intermediates" not in taken):
            argument = "(return_intermediates=True)" if needs_intermediates else ""
            raise ValueError(
                f"The task's metrics need `{METHODS[kind]}{argument}`, which "
                f"{type(model).__name__} does not offer. Add it, or drop the metric."
            )

        def call(params: Any, mutables: Any, batch: Any, ids: jax.Array) -> Any:
            offered = {"flax_mutables": mutables, "example_ids": ids}
            offered |= {"return_intermediates": True} if needs_intermediates else {}
            return method(params, batch, **{k: x for k, x in offered.items() if k in taken})

        self._call = jax.jit(call, out_shardings=partitioner.placement.replicated)
        self._partitioner = partitioner
        self._predicts = METHODS[kind] != "score_batch"
        self._decode_length = decode_length if self._predicts else None
        self._eos_id = getattr(getattr(model, "output_vocabulary", None), "eos_id", None)
        self._trims = registry.takes_any_layout(model)
        self._compiled: set[Widths] = set()
        self._batch_size = self._round_up(batch_size)

    def __call__(
        self, dataset: tf.data.Dataset, state: TrainState, on_batch: Callable[[], None]
    ) -> Any:
        chunks = list(self.chunks(dataset, int(dataset.cardinality()), state, on_batch))
        indices, outputs = _concatenate(chunks)
        values, aux = outputs if isinstance(outputs, tuple) else (outputs, None)
        numbered = list(zip(indices.tolist(), values, strict=True))
        return numbered if aux is None else (numbered, jax.tree.map(list, aux))

    def chunks(
        self, dataset: tf.data.Dataset, size: int, state: TrainState, on_batch: Callable[[], None]
    ) -> Iterator[tuple[np.ndarray, Any]]:
        """Yields the indices and outputs of some thousand examples at a time, in their order."""
        done = cut = 0
        with progress("predicting" if self._predicts else "scoring", size) as update:
            chunked = dataset.batch(_BATCHES_IN_A_CHUNK * self._batch_size)
            for indices, features in chunked.as_numpy_iterator():
                parts = []
                for rows, room, batch in self._batches(features):
                    parts.append((rows, self._run(state, batch, indices[rows], room)))
                    update(done := done + len(rows))
                    on_batch()
                order, outputs = _concatenate(parts)
                outputs = jax.tree.map(lambda x, at=order: x[np.argsort(at)], outputs)
                tokens = jax.tree.leaves(outputs)[0]
                if self._predicts and self._eos_id is not None:
                    cut += int((tokens != self._eos_id).all(axis=-1).sum())
                yield indices, outputs
        if cut:
            _logger.info(
                "%d of %d predictions were cut at %d tokens (MAX_DECODE_LENGTH).",
                *(cut, done, tokens.shape[-1]),
            )

    def _batches(self, features: _Features) -> Iterator[tuple[np.ndarray, int, _Features]]:
        sides = {"encoder": "encoder_input_tokens", "decoder": "decoder_target_tokens"}
        fixed = {}
        if self._decode_length and sides["encoder"] in features:
            fixed["decoder"] = self._decode_length
        trimmed = ["encoder"] if self._predicts else list(sides)
        count = len(jax.tree.leaves(features)[0])
        if self._trims:
            tokens = [features[sides[side]] for side in trimmed]
            lengths = np.stack(list(map(real_lengths, tokens)), axis=1)
        else:
            trimmed, tokens, lengths = [], [], np.zeros((count, 0), int)
        limits = tuple(array.shape[1] for array in tokens)
        for rows, widths in plan_batches(lengths, limits, self._batch_size, self._compiled):
            self._compiled.add(widths)
            by_side = fixed | dict(zip(trimmed, widths, strict=True))
            batch = {name: array[rows] for name, array in features.items()}
            for name in batch:
                if width := by_side.get(name.partition("_")[0]):
                    batch[name] = resize(batch[name], width)
            yield rows, self._round_up(rows_that_fit(self._batch_size, widths)), batch

    def _round_up(self, rows: int) -> int:
        return rows + -rows % self._partitioner.mesh.shape["data"]

    def _run(self, state: TrainState, batch: _Features, ids: np.ndarray, room: int) -> Any:
        """Fills a short batch with copies of its last row, whose outputs are dropped."""
        filled = np.minimum(np.arange(room), len(ids) - 1)
        sharding = self._partitioner.placement.batch_sharding
        placed = jax.tree.map(lambda x: put(x[filled], sharding), (batch, ids.astype(np.int32)))
        with self._partitioner.placement.tracing():
            outputs = self._call(state.params, state.flax_mutables, *placed)
        return jax.tree.map(lambda x: x[: len(ids)], jax.device_get(outputs))


def _concatenate(trees: list[Any]) -> Any:
    return jax.tree.map(lambda *parts: np.concatenate(parts), *trees)
