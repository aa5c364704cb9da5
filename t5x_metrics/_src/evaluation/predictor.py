"""One task of the `infer` command, whatever its data."""

from collections.abc import Callable, Iterable
from typing import Any

from etils import epath

from t5x_metrics._src.base.trees import Batch
from t5x_metrics._src.evaluation.answers import Answers
from t5x_metrics._src.evaluation.journal import Resume
from t5x_metrics._src.evaluation.predictions import Predictions
from t5x_metrics._src.evaluation.rows import Row, write_rows
from t5x_metrics._src.models.protocol import Abilities
from t5x_metrics._src.runs.layout import predictions_file
from t5x_metrics._src.step.state import TrainState


class Predictor:
    """Writes a task's predictions.

    Args:
      name: the task's.
      stream: runs its examples through the model.
      to_rows: turns the outputs of `stream` into the file's rows.

    Attributes:
      digest: differs if the examples or their limits do.
    """

    def __init__(
        self,
        name: str,
        stream: Predictions | Answers,
        to_rows: Callable[[Iterable[Any]], Iterable[Row]],
    ) -> None:
        self.name, self.digest = name, stream.digest
        self._stream, self._to_rows = stream, to_rows

    def first_batch(self) -> Batch:
        return self._stream.first_batch()

    def write(
        self,
        state: TrainState,
        folder: epath.Path,
        on_batch: Callable[[], None],
        resume: Resume | None = None,
    ) -> epath.Path:
        """On process 0, writes a row for each example. Returns the file's path."""
        path = predictions_file(folder, self.name)
        with self._stream.run(state, on_batch, resume, path.stem) as outputs:
            if outputs is not None:
                write_rows(path, self._to_rows(outputs))
        return path


def prediction_needs(model: Abilities) -> set[str]:
    """The model's aux values are written too, if it has any."""
    return {"prediction", "aux"} if model.predict_batch_with_aux else {"prediction"}
