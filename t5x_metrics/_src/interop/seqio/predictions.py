"""Inference on a seqio task, which need have no targets."""

import json
from collections.abc import Callable, Iterator

import seqio
import tensorflow as tf
from etils import epath

from t5x_metrics._src.base.trees import Batch
from t5x_metrics._src.evaluation.journal import Resume
from t5x_metrics._src.evaluation.limits import require_memory
from t5x_metrics._src.evaluation.model_pass import ModelPass, Outputs
from t5x_metrics._src.evaluation.rows import Row, decode_prediction, write_rows
from t5x_metrics._src.evaluation.settings import Settings
from t5x_metrics._src.evaluation.stream import Stream
from t5x_metrics._src.interop.seqio import registry
from t5x_metrics._src.interop.seqio.features import ConvertedFeatures
from t5x_metrics._src.interop.seqio.json_encoder import StrictEncoder
from t5x_metrics._src.interop.seqio.splits import Split, longest
from t5x_metrics._src.models.abilities import Abilities
from t5x_metrics._src.runs.layout import predictions_file
from t5x_metrics._src.step.state import TrainState


class TaskPredictor:
    """A `Predictor`. The model's aux values are written too, if it has any."""

    def __init__(
        self, task: seqio.Task, split: Split, model: Abilities, settings: Settings
    ) -> None:
        if "inputs" not in task.output_features:
            raise ValueError(f"{task.name!r} has no feature `inputs` to predict from. Add one.")
        lengths = dict(settings.lengths)
        if "targets" not in task.output_features:  # That length then only limits the predictions.
            lengths.pop("targets", None)
        registry.check_lengths(lengths, task, model, complete=False)
        examples = split.read(task, settings)
        sizes = split.measure(task.name, examples, ["inputs"])
        require_memory(sizes, model, settings, split.namer(task.name))
        limits = settings.limits(longest([sizes]))
        limits["targets"] = settings.decode_length(limits["inputs"])
        # Any targets are hidden from the model.
        blank = examples.map(lambda example: example | {"targets": tf.zeros(0, tf.int32)})
        rows = registry.converter_for(task, model, pack=False)(blank, limits)
        feature = task.output_features.get("targets", task.output_features["inputs"])
        self._examples, self._vocabulary = examples, model.output_vocabulary or feature.vocabulary
        self._stop = model.stop
        needs = {"prediction", "aux"} if model.predict_batch_with_aux else {"prediction"}
        self._stream = Stream(
            ModelPass(model, needs, settings.placement, limits["targets"]),
            ConvertedFeatures(rows, limits),
            settings.batch_size,
            trim=registry.takes_any_layout(model),
        )
        self.name, self.digest = task.name, self._stream.digest

    def first_batch(self) -> Batch:
        return self._stream.first_batch()

    def write(
        self,
        state: TrainState,
        folder: epath.Path,
        on_batch: Callable[[], None],
        resume: Resume | None = None,
    ) -> epath.Path:
        path = predictions_file(folder, self.name)
        with self._stream.run(state, on_batch, resume, path.stem) as outputs:
            if outputs is not None:
                pairs = zip(_shown_inputs(self._examples), outputs, strict=True)
                write_rows(path, (self._row(*pair) for pair in pairs))
        return path

    def _row(self, inputs: Row, outputs: Outputs) -> Row:
        prediction = decode_prediction(self._vocabulary, outputs["prediction"], self._stop)
        return {"inputs": inputs, "prediction": prediction, "aux": outputs.get("aux", {})}


def _shown_inputs(examples: tf.data.Dataset) -> Iterator[Row]:
    """Tokens say nothing that their text does not. Ids and the like are passed through."""
    names = examples.element_spec
    kept = [k for k in names if f"{k}_pretokenized" not in names and not k.startswith("targets")]
    for example in examples.map(lambda each: {k: each[k] for k in kept}).as_numpy_iterator():
        yield json.loads(json.dumps(example, cls=StrictEncoder))
