"""Writes a model's predictions for examples that need have no targets."""

from collections.abc import Callable, Iterable

from etils import epath

from t5x_metrics._src.data.vocabulary import Vocabulary
from t5x_metrics._src.evaluation.features import Features
from t5x_metrics._src.evaluation.journal import Resume
from t5x_metrics._src.evaluation.model_pass import ModelPass, Outputs
from t5x_metrics._src.evaluation.rows import Row, decode_prediction, write_rows
from t5x_metrics._src.evaluation.settings import Settings
from t5x_metrics._src.evaluation.stream import Stream
from t5x_metrics._src.models.abilities import Abilities
from t5x_metrics._src.runs.layout import predictions_file
from t5x_metrics._src.step.state import TrainState


class Predictor:
    """One task of the `infer` command.

    Args:
      name: of the task.
      features: with blank targets, as wide as a prediction may be.
      inputs: yields what each example's row shows of it.
      vocabulary: decodes the predictions.
      model: its aux values are written too, if it has any.
      settings: the batch size and the mesh.
      trim: as for `Stream`.
    """

    def __init__(
        self,
        name: str,
        features: Features,
        inputs: Callable[[], Iterable[Row]],
        vocabulary: Vocabulary,
        model: Abilities,
        settings: Settings,
        *,
        trim: bool,
    ) -> None:
        self.name, self._inputs, self._vocabulary = name, inputs, vocabulary
        needs = {"prediction", "aux"} if model.predict_batch_with_aux else {"prediction"}
        _, decode_length = features.limits
        model_pass = ModelPass(model, needs, settings.placement, decode_length)
        self.stream = Stream(model_pass, features, settings.batch_size, trim=trim)

    def write(
        self,
        state: TrainState,
        folder: epath.Path,
        on_batch: Callable[[], None],
        resume: Resume | None = None,
    ) -> epath.Path:
        path = predictions_file(folder, self.name)
        with self.stream.run(state, on_batch, resume, path.stem) as outputs:
            if outputs is not None:
                pairs = zip(self._inputs(), outputs, strict=True)
                write_rows(path, (self._row(*pair) for pair in pairs))
        return path

    def _row(self, inputs: Row, outputs: Outputs) -> Row:
        prediction = decode_prediction(self._vocabulary, outputs["prediction"])
        return {"inputs": inputs, "prediction": prediction, "aux": outputs.get("aux", {})}
