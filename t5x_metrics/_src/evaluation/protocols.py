"""What the commands need of an evaluator, whatever its data."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from t5x_metrics._src.base.trees import Batch
from t5x_metrics._src.evaluation.journal import Resume
from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.step.state import TrainState


class Evaluator(Protocol):
    @property
    def task_names(self) -> Sequence[str]:
        """The tasks that have metrics of their own."""

    @property
    def digests(self) -> Mapping[str, str]:
        """For every task, a text that differs if its examples or their limits do."""

    @property
    def directions(self) -> Mapping[str, Mapping[str, str]]:
        """By task and tag, whether "higher" or "lower" is better, where a metric declares it."""

    @property
    def loss_batches(self) -> Mapping[str, Callable[[], Iterable[Batch]]]:
        """For every task, a function that yields this process's shard of its batches."""

    def __call__(
        self,
        train_state: TrainState,
        step: int,
        on_batch: Callable[[], None],
        resume: Resume | None = None,
    ) -> dict[str, Summary]:
        """On process 0, writes the rows and returns the values by task."""
