"""Writes a model's predictions for examples that need have no targets."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import seqio
import tensorflow as tf
from etils import epath

from t5x_metrics._src.base.arguments import require_count
from t5x_metrics._src.interop.seqio import registry
from t5x_metrics._src.interop.seqio.inference import Inference, OutputType
from t5x_metrics._src.interop.seqio.json_encoder import StrictEncoder
from t5x_metrics._src.interop.seqio.splits import longest, measure, read_examples, room_for
from t5x_metrics._src.sharding.partitioner import Partitioner
from t5x_metrics._src.step.state import TrainState


class Predictor:
    """Streams one task's inputs through a model. The arguments are `TaskEvaluator`'s."""

    def __init__(
        self,
        task: seqio.Task,
        model: Any,
        *,
        batch_size: int,
        partitioner: Partitioner,
        split: str,
        lengths: Mapping[str, int] | None,
        max_examples: int | None,
        max_decode_length: int | None,
        use_cached: bool,
    ) -> None:
        if "inputs" not in task.output_features:
            raise ValueError(f"{task.name!r} has no feature `inputs` to predict from. Add one.")
        if max_decode_length is not None:
            require_count("MAX_DECODE_LENGTH", max_decode_length)
        lengths = dict(lengths or {})
        own = {k: n for k, n in lengths.items() if k != "targets" or k in task.output_features}
        registry.check_lengths(own, task, model, complete=False)
        self.name = task.name
        self._examples = read_examples(task, split, own or None, max_examples, use_cached)
        sizes = measure(self._examples, ["inputs"], task.name, split)
        self._size, limits = len(sizes["inputs"]), longest([sizes]) | lengths
        limits["targets"] = max_decode_length or lengths.get("targets", room_for(limits["inputs"]))
        # Any targets are hidden from the model. Packing and padding take a zero for nothing.
        blank = self._examples.map(lambda example: example | {"targets": tf.zeros(0, tf.int32)})
        self.features = registry.converter_class(model)(pack=False)(blank, limits)
        feature = task.output_features.get("targets", task.output_features["inputs"])
        self._vocabulary = getattr(model, "output_vocabulary", None) or feature.vocabulary
        has_aux = hasattr(model, "predict_batch_with_aux")
        kind = OutputType.PREDICTION_WITH_AUX if has_aux else OutputType.PREDICTION
        self._inference = Inference(model, kind, partitioner, batch_size, None)

    def write(self, state: TrainState, folder: epath.Path, check: Callable[[], None]) -> epath.Path:
        """Writes a row an example, on process 0. The file gets its name when it is whole."""
        path = folder / f"{self.name}-predict.jsonl"
        rows = self._rows(state, check)
        if jax.process_index() != 0:
            for _ in rows:  # Every process takes part in each batch.
                pass
            return path
        partial = path.with_suffix(".partial")
        with partial.open("w") as file:
            for row in rows:
                file.write(json.dumps(row, cls=StrictEncoder) + "\n")
        partial.replace(path)
        return path

    def _rows(self, state: TrainState, check: Callable[[], None]) -> Iterator[dict[str, Any]]:
        # Tokens say nothing that their text does not. Ids and the like are passed through.
        spec = self._examples.element_spec
        kept = [k for k in spec if f"{k}_pretokenized" not in spec and not k.startswith("targets")]
        shown = self._examples.map(lambda example: {k: example[k] for k in kept})
        examples = shown.as_numpy_iterator()
        for _, outputs in self._inference.chunks(
            self.features.enumerate(), self._size, state, check
        ):
            tokens, aux = outputs if isinstance(outputs, tuple) else (outputs, {})
            for i, row in enumerate(tokens):
                yield {
                    "inputs": next(examples),
                    "prediction": self._decode(row),
                    "aux": jax.tree.map(lambda x, i=i: x[i], aux),
                }

    def _decode(self, tokens: Any) -> Any:
        """A model may return several decodes an example."""
        if tokens.ndim > 1:
            return list(map(self._decode, tokens))
        return self._vocabulary.decode(tokens.tolist())
