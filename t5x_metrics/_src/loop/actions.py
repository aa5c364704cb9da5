"""The built-in hooks."""

import itertools
import logging
import math
from typing import Any

import jax
from etils import epath

from t5x_metrics._src.base import migration
from t5x_metrics._src.base.arguments import require_count, require_number
from t5x_metrics._src.loop.hooks import (
    BaseAction,
    MetricsByTask,
    as_metric_name,
    choose_mode,
    read_scalar,
    sign_of,
)
from t5x_metrics._src.metrics.base import Direction
from t5x_metrics._src.step.state import TrainState

_logger = logging.getLogger(__name__)


class EarlyStoppingAction(BaseAction):
    """Stops when a metric has not improved for `patience` values.

    `mode` is "min" or "max". In `train` it defaults to the direction that the metric declares.

    A value improves on another if it is better by more than `atol + rtol * abs(other)`. NaN never
    improves. With `against="previous"`, as in T5X, it stops when `patience` values in a row hold
    no improvement from one to the next. With `against="best"` it stops after `patience` values
    that do not improve on the best so far.

    >>> import clu.values
    >>> hook = EarlyStoppingAction(("dev", "loss"), "min", patience=2)
    >>> [hook.run(None, {"dev": {"loss": clu.values.Scalar(x)}}) for x in (3.0, 2.0, 2.5)]
    [False, False, True]
    """

    def __init__(
        self,
        metric: tuple[str, str],
        mode: str | None = None,
        patience: int = 3,
        atol: float = 0.0,
        rtol: float = 0.0,
        *,
        against: str = "previous",
    ) -> None:
        self.watches = as_metric_name("metric", metric)
        self._sign = 0 if mode is None else sign_of("mode", mode)
        self._mode = mode
        require_count("patience", patience)
        require_number("atol", atol)
        require_number("rtol", rtol)
        if against not in ("previous", "best"):
            raise ValueError(f"`against` must be 'previous' or 'best', not {against!r}.")
        self._against = against
        self._patience = patience
        self._atol = atol
        self._rtol = rtol
        self._history: list[float] = []

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migration.early_stopping_attributes(state))

    def set_direction(self, declared: Direction | None) -> None:
        """Takes the direction that the watched metric declares. `train` calls it."""
        mode = choose_mode("EarlyStoppingAction.mode", self._mode, self.watches[1], declared)
        self._sign = sign_of("mode", mode)

    def run(self, train_state: TrainState, metrics_by_task: MetricsByTask) -> bool:
        if not self._sign:
            raise ValueError("Outside `train`, EarlyStoppingAction needs a `mode`: 'min' or 'max'.")
        value = read_scalar(type(self).__name__, metrics_by_task, *self.watches)
        if self._against == "best":
            self._history = self._since_the_best([*self._history, value])
            has_best = math.isfinite(self._history[0])
            not_better = self._history[1:] if has_best else self._history
            return len(not_better) >= self._patience
        self._history = [*self._history, value][-self._patience :]
        pairs = itertools.pairwise(self._history)
        improved = any(self._improves(previous, current) for previous, current in pairs)
        return len(self._history) == self._patience and not improved

    def get_state(self) -> list[float]:
        return list(self._history)

    def set_state(self, state: list[float]) -> None:
        self._history = list(state)

    def _since_the_best(self, values: list[float]) -> list[float]:
        """The last value that improved on all before it, and those after it."""
        best = 0
        for index, value in enumerate(values):
            if math.isfinite(value) and self._improves(values[best], value):
                best = index
        return values[best:]

    def _improves(self, previous: float, current: float) -> bool:
        if not math.isfinite(previous):
            return math.isfinite(current)
        return self._sign * (previous - current) > self._atol + self._rtol * abs(previous)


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


class ProfilerAction(BaseAction):
    """Records a JAX profiler trace of `num_steps` steps from `first_step`, on every process.

    Bind it under `TRAIN`. TensorBoard's profile plugin and Perfetto read the trace.

    >>> ProfilerAction("runs/a/profile", first_step=10, num_steps=3).steps
    range(10, 13)
    """

    acts_on_steps = True

    def __init__(
        self, log_dir: epath.PathLike, *, first_step: int = 10, num_steps: int = 5
    ) -> None:
        require_count("first_step", first_step)
        require_count("num_steps", num_steps)
        self.steps = range(first_step, first_step + num_steps)
        self.step_recorder = _Trace(str(log_dir))

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(migration.profiler_attributes(state, _Trace))

    def run(self, train_state: TrainState, metrics_by_task: MetricsByTask) -> bool:
        return False


class _Trace:
    """JAX's profiler as a `StepRecorder`."""

    def __init__(self, log_dir: str) -> None:
        self._log_dir = log_dir
        self.is_recording = False

    def start(self) -> None:
        jax.profiler.start_trace(self._log_dir)
        self.is_recording = True

    def stop(self) -> None:
        jax.profiler.stop_trace()
        self.is_recording = False
        _logger.info("Wrote a profiler trace to %s.", self._log_dir)
