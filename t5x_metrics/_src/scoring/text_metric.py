"""What a text metric is. To add one, write its record in a file and list it in `table.py`."""

import array
import dataclasses
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from t5x_metrics._src.scoring.bootstrap import Measure, mean_of

# From an example's target, and its prediction or score, to the same count of numbers each time.
RowStatistics = Callable[[str, Any], Sequence[float]]
# From the statistics of all examples, [examples, numbers], to the metric on any resample of them.
Reducer = Callable[[np.ndarray], Measure]


class Misfits(NamedTuple):
    """The targets that a `TargetCheck` did not accept."""

    number: int
    total: int  # Of all targets.
    examples: list[str]  # The first few that differ.


class TargetCheck(NamedTuple):
    """Finds targets on which the metric has no value, or a misleading one.

    Attributes:
      accepts: judges one target.
      verdict: after the last target, warns or raises a `ValueError` if the misfits are too many.
    """

    accepts: Callable[[str], bool]
    verdict: Callable[[Misfits], None]


class Invalid(NamedTuple):
    """Predictions that a metric cannot read. Their count is logged beside it.

    Attributes:
      tag: of the count.
      warning: formats the count, and words that quote one such prediction.
      row_statistics: as a metric's.
      find: from those statistics and the task's labels, to whether each example is invalid.
    """

    tag: str
    warning: str
    row_statistics: RowStatistics
    find: Callable[[np.ndarray, Collection[str]], np.ndarray]


def mean(statistics: np.ndarray) -> Measure:
    """The reducer of a metric that averages one number for each example."""
    return mean_of(statistics[:, 0])


@dataclasses.dataclass(frozen=True)
class TextMetric:
    """A metric of example rows. Shares are in percent, as T5's are.

    Attributes:
      needs: the field of a row that it reads, beside the target.
      row_statistics: all that it keeps of an example.
      reducer: makes the metric from those.
      higher_is_better: its direction.
      target_checks: judge the targets before any training.
      invalid: the predictions to count as unreadable.

    >>> too_long = TextMetric(
    ...     needs="prediction",
    ...     row_statistics=lambda target, prediction: [100 * (len(prediction) > len(target))],
    ...     reducer=mean,
    ...     higher_is_better=False,
    ... )
    >>> too_long.measure(["yes", "no"], ["yes", "maybe"])(np.ones(2))
    50.0
    """

    needs: Literal["prediction", "score"]
    row_statistics: RowStatistics
    reducer: Reducer
    higher_is_better: bool
    target_checks: Sequence[TargetCheck] = ()
    invalid: Invalid | None = None

    def measure(self, targets: Iterable[str], outputs: Iterable[Any]) -> Measure:
        statistics = PackedStatistics(self.row_statistics)
        for target, output in zip(targets, outputs, strict=True):
            statistics.add(target, output)
        return self.reducer(statistics.to_array())


class PackedStatistics:
    """The row statistics of a stream of examples, at 8 bytes a number."""

    def __init__(self, row_statistics: RowStatistics) -> None:
        self._row_statistics = row_statistics
        self._numbers = array.array("d")
        self.size = 0

    def add(self, target: str, output: Any) -> None:
        self._numbers.extend(self._row_statistics(target, output))
        self.size += 1

    def to_array(self) -> np.ndarray:
        return np.frombuffer(self._numbers).reshape(self.size, -1)
