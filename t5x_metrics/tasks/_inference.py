"""Runs a model's predict and score methods over an enumerated dataset, as seqio asks."""

import inspect
import logging
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import numpy as np
import seqio
import tensorflow as tf

from t5x_metrics.summaries._console import progress
from t5x_metrics.training import Partitioner, TrainState
from t5x_metrics.training._partitioner import put

_logger = logging.getLogger(__name__)
OutputType: TypeAlias = seqio.metrics.ModelOutputType
METHODS = {
    OutputType.PREDICTION: "predict_batch",
    OutputType.PREDICTION_WITH_AUX: "predict_batch_with_aux",
    OutputType.SCORE: "score_batch",
}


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
        method = getattr(model, METHODS[kind])
        takes_state = "flax_mutables" in inspect.signature(method).parameters

        def call(params: Any, mutables: Any, batch: Any) -> Any:
            return method(params, batch, **({"flax_mutables": mutables} if takes_state else {}))

        self._call = jax.jit(call, out_shardings=partitioner.replicated)
        self._kind, self._partitioner = kind, partitioner
        self._decode_length = None if kind is OutputType.SCORE else decode_length
        self._eos_id = getattr(getattr(model, "output_vocabulary", None), "eos_id", None)
        ways = partitioner.mesh.shape["data"]
        self._batch_size = -(-batch_size // ways) * ways

    def __call__(
        self, dataset: tf.data.Dataset, state: TrainState, on_batch: Callable[[], None]
    ) -> Any:
        title = "scoring" if self._kind is OutputType.SCORE else "predicting"
        indices: list[int] = []
        outputs = []
        with progress(title, int(dataset.cardinality())) as update:
            for index, batch in dataset.batch(self._batch_size).as_numpy_iterator():
                placed = {name: self._place(name, x, batch) for name, x in batch.items()}
                with self._partitioner._tracing():
                    output = jax.device_get(self._call(state.params, state.flax_mutables, placed))
                outputs.append(output)
                indices += index.tolist()
                update(len(indices))
                on_batch()
        joined = jax.tree.map(lambda *parts: np.concatenate(parts)[: len(indices)], *outputs)
        values, aux = joined if self._kind is OutputType.PREDICTION_WITH_AUX else (joined, None)
        if self._kind is not OutputType.SCORE:
            self._report_unfinished(values)
        numbered = list(zip(indices, values, strict=True))
        return numbered if aux is None else (numbered, jax.tree.map(list, aux))

    def _place(self, name: str, array: np.ndarray, batch: Any) -> jax.Array:
        """Fills a short batch with copies of its last row, whose outputs are dropped."""
        array = array[np.minimum(np.arange(self._batch_size), len(array) - 1)]
        if self._decode_length and name.startswith("decoder_") and "encoder_input_tokens" in batch:
            array = array[:, : self._decode_length]
            array = np.pad(array, [(0, 0), (0, self._decode_length - array.shape[1])])
        return put(array, self._partitioner.batch_sharding)

    def _report_unfinished(self, tokens: np.ndarray) -> None:
        if self._eos_id is not None and (cut := int((tokens != self._eos_id).all(axis=-1).sum())):
            _logger.info(
                "%d of %d predictions were cut at %d tokens (MAX_DECODE_LENGTH).",
                *(cut, len(tokens), tokens.shape[-1]),
            )
