"""Hooks, with T5X's names and signatures."""

import abc
import difflib
import enum
import logging
import math
from collections.abc import Collection, Mapping
from typing import Any

import clu.values
import jax
from etils import epath

from t5x_metrics._src.base.arguments import require_count, require_number
from t5x_metrics._src.step.state import TrainState

_logger = logging.getLogger(__name__)
MetricsByTask = Mapping[str, Mapping[str, clu.values.Value]]


class ActionMode(enum.Enum):
    """When a hook runs: after a logging window, a loss evaluation or an inference evaluation.

    >>> ActionMode["TRAIN_EVAL"]
    <ActionMode.TRAIN_EVAL: 2>
    """

    TRAIN = 1
    TRAIN_EVAL = 2
    INFER_EVAL = 3


class BaseAction(abc.ABC):
    """A hook. It runs on process 0, and its decision reaches every process.

    A hook with state adds `get_state()` and `set_state(state)`, and is checkpointed. The state
    may hold numbers, strings, bytes, arrays, lists, tuples and dicts. A hook that sets
    `watches = (task, metric)` has that name checked before training starts.

    >>> class StopWhenGood(BaseAction):
    ...     def run(self, train_state, metrics_by_task):
    ...         return metrics_by_task["train"]["loss"].value < 0.1
    >>> StopWhenGood().run(None, {"train": {"loss": clu.values.Scalar(0.05)}})
    True
    """

    @abc.abstractmethod
    def run(self, train_state: TrainState, metrics_by_task: MetricsByTask) -> bool:
        """Returns true to stop the run."""


class EarlyStoppingAction(BaseAction):
    """Stops when `patience` values in a row hold no improvement from one to the next.

    As in T5X, each value is compared with the one before it, not with the best so far. It
    improves if it is better by more than `atol + rtol * abs(previous)`. NaN never improves.

    >>> hook = EarlyStoppingAction(("dev", "loss"), "min", patience=2)
    >>> [hook.run(None, {"dev": {"loss": clu.values.Scalar(x)}}) for x in (3.0, 2.0, 2.5)]
    [False, False, True]
    """

    def __init__(
        self,
        metric: tuple[str, str],
        mode: str,
        patience: int = 3,
        atol: float = 0.0,
        rtol: float = 0.0,
    ) -> None:
        self.watches = as_metric_name("metric", metric)
        self._sign = sign_of("mode", mode)
        require_count("patience", patience)
        require_number("atol", atol)
        require_number("rtol", rtol)
        self._patience, self._atol, self._rtol = patience, atol, rtol
        self._history: list[float] = []

    def run(self, train_state: TrainState, metrics_by_task: MetricsByTask) -> bool:
        value = read_scalar(type(self).__name__, metrics_by_task, *self.watches)
        self._history = [*self._history, value][-self._patience :]
        improved = any(map(self._improves, self._history, self._history[1:]))
        return len(self._history) == self._patience and not improved

    def get_state(self) -> list[float]:
        return list(self._history)

    def set_state(self, state: list[float]) -> None:
        self._history = list(state)

    def _improves(self, previous: float, current: float) -> bool:
        if not math.isfinite(previous):
            return math.isfinite(current)
        return self._sign * (previous - current) > self._atol + self._rtol * abs(previous)


class TerminateOnNanAction(BaseAction):
    """Stops when a metric is NaN or infinite.

    >>> TerminateOnNanAction("train").run(None, {"train": {"loss": clu.values.Scalar(math.nan)}})
    True
    """

    def __init__(self, task: str, metric: str = "loss") -> None:
        self.watches = as_metric_name("task, metric", (task, metric))

    def run(self, train_state: TrainState, metrics_by_task: MetricsByTask) -> bool:
        return not math.isfinite(read_scalar(type(self).__name__, metrics_by_task, *self.watches))


class NonFiniteGuard(BaseAction):
    """Skips steps whose loss, gradient or update is not finite. Bind it under `TRAIN`.

    The compiled step does the skipping, and keeps such a step out of the averages. Once
    `max_in_a_row` steps in a row were skipped, the run stops at the end of that logging window.

    >>> NonFiniteGuard(3).run(None, {"train": {"non_finite/most_in_a_row": clu.values.Scalar(3)}})
    True
    """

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

    def __init__(
        self, log_dir: epath.PathLike, *, first_step: int = 10, num_steps: int = 5
    ) -> None:
        require_count("first_step", first_step)
        require_count("num_steps", num_steps)
        self.steps = range(first_step, first_step + num_steps)
        self._log_dir = str(log_dir)
        self._recording = False

    def run(self, train_state: TrainState, metrics_by_task: MetricsByTask) -> bool:
        return False

    def _record(self, on: bool) -> None:
        if on and not self._recording:
            jax.profiler.start_trace(self._log_dir)
        elif self._recording and not on:
            jax.profiler.stop_trace()
            _logger.info("Wrote a profiler trace to %s.", self._log_dir)
        self._recording = on


def as_metric_name(name: str, value: Any) -> tuple[str, str]:
    if not (isinstance(value, tuple | list) and [type(part) for part in value] == [str, str]):
        raise ValueError(f"`{name}` must be `(task, metric)`, like ('dev', 'loss'), not {value!r}.")
    return value[0], value[1]


def sign_of(name: str, mode: str) -> int:
    """The factor that makes lower better."""
    if mode not in ("min", "max"):
        raise ValueError(f"`{name}` must be 'min' or 'max', not {mode!r}.")
    return 1 if mode == "min" else -1


def require_watched(watcher: str, kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        close = difflib.get_close_matches(name, known, n=1)
        # One line for a statistic of every parameter.
        listed = {k.split("/")[0] + "/..." if k.startswith("weight_") else k for k in known}
        raise ValueError(
            f"{watcher} watches the {kind} {name!r}, which does not exist. "
            + (f"Did you mean {close[0]!r}? " if close else "")
            + f"The {kind}s are: {', '.join(sorted(listed)) or 'none'}."
        )


def read_scalar(watcher: str, metrics_by_task: MetricsByTask, task: str, metric: str) -> float:
    require_watched(watcher, "task", task, metrics_by_task)
    require_watched(watcher, "metric", metric, metrics_by_task[task])
    value = metrics_by_task[task][metric]
    number = getattr(value, "value", value)
    if isinstance(number, str) or getattr(number, "size", 1) != 1:
        raise TypeError(f"{watcher} watches {metric!r}, a {type(value).__name__}; choose a scalar.")
    return float(number)
