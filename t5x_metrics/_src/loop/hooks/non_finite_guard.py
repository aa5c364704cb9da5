"""Has the compiled step skip what is not finite."""

from t5x_metrics._src.base.arguments import require_count
from t5x_metrics._src.loop.hooks.base import BaseAction, MetricsByTask
from t5x_metrics._src.step.state import TrainState


class NonFiniteGuard(BaseAction):
    """Skips steps whose loss, gradient or update is not finite. Bind it under `TRAIN`.

    The compiled step does the skipping, and keeps such a step out of the averages. Once
    `max_in_a_row` steps in a row were skipped, the run stops at the end of that logging window.

    >>> import clu.values
    >>> NonFiniteGuard(3).run(None, {"train": {"non_finite/most_in_a_row": clu.values.Scalar(3)}})
    True
    """

    acts_on_steps = True
    skips_non_finite = True
    detects_divergence = True

    def __init__(self, max_in_a_row: int = 10) -> None:
        require_count("max_in_a_row", max_in_a_row)
        self._max_in_a_row = max_in_a_row

    def run(self, train_state: TrainState, metrics_by_task: MetricsByTask) -> bool:
        longest = metrics_by_task["train"].get("non_finite/most_in_a_row")
        return longest is not None and longest.value >= self._max_in_a_row
