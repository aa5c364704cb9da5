"""Stops a run whose metric is not finite."""

import math

from t5x_metrics._src.loop.hooks.base import BaseAction, MetricsByTask
from t5x_metrics._src.loop.hooks.watching import as_metric_name, read_scalar
from t5x_metrics._src.step.state import TrainState


class TerminateOnNanAction(BaseAction):
    """Stops when a metric is NaN or infinite.

    >>> import clu.values
    >>> TerminateOnNanAction("train").run(None, {"train": {"loss": clu.values.Scalar(math.nan)}})
    True
    """

    detects_divergence = True

    def __init__(self, task: str, metric: str = "loss") -> None:
        self.watches = as_metric_name("task, metric", (task, metric))

    def run(self, train_state: TrainState, metrics_by_task: MetricsByTask) -> bool:
        return not math.isfinite(read_scalar(type(self).__name__, metrics_by_task, *self.watches))
