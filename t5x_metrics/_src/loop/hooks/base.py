"""What a hook is, and what else it may ask of the loop."""

import abc
import enum
from collections.abc import Container, Mapping, Sequence
from typing import Any, Protocol, TypeGuard, runtime_checkable

import clu.values

from t5x_metrics._src.metrics.base import Direction
from t5x_metrics._src.step.state import TrainState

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
    `watches = (task, metric)` has that name checked before training starts. If `run` has an
    argument `writer`, it gets one that logs to the run's writers, beside the training metrics.

    >>> class StopWhenGood(BaseAction):
    ...     def run(self, train_state, metrics_by_task):
    ...         return metrics_by_task["train"]["loss"].value < 0.1
    >>> StopWhenGood().run(None, {"train": {"loss": clu.values.Scalar(0.05)}})
    True
    """

    @abc.abstractmethod
    def run(self, train_state: TrainState, metrics_by_task: MetricsByTask) -> bool:
        """Returns true to stop the run."""


class Hook(Protocol):
    """All that a hook needs. It may follow any of the protocols below as well."""

    def run(self, train_state: TrainState, metrics_by_task: MetricsByTask, /) -> bool:
        """Returns true to stop the run."""


# By an `ActionMode`, ours or T5X's, or by its name.
Actions = (
    Mapping[str, Sequence[Hook]]
    | Mapping[ActionMode, Sequence[Hook]]
    | Mapping[str | enum.Enum, Sequence[Hook]]
)


class Stateful(Protocol):
    """Is checkpointed."""

    def get_state(self) -> Any: ...

    def set_state(self, state: Any, /) -> None: ...


class WatchesMetric(Protocol):
    """Has its `(task, metric)` checked before training starts."""

    watches: tuple[str, str]


@runtime_checkable
class NeedsDirection(WatchesMetric, Protocol):
    """Is told before training starts which way its metric is better, if that is declared."""

    def set_direction(self, declared: Direction | None, /) -> None: ...


@runtime_checkable
class DetectsDivergence(Protocol):
    """Says whether a run that it stops has diverged."""

    detects_divergence: bool


@runtime_checkable
class ActsOnSteps(Protocol):
    """Must be bound under `TRAIN`. The class says so, since the T5X plugin asks before building."""

    acts_on_steps: bool


@runtime_checkable
class SkipsNonFinite(ActsOnSteps, Protocol):
    """Has the compiled step leave the state as it was, when a step is not finite."""

    skips_non_finite: bool


class StepRecorder(Protocol):
    """Is started and stopped on every process, while the devices are idle."""

    is_recording: bool

    def start(self) -> None: ...

    def stop(self) -> None: ...


@runtime_checkable
class RecordsSteps(ActsOnSteps, Protocol):
    """Has its recorder on during `steps`. It is never run, so that no window waits for it."""

    @property
    def steps(self) -> Container[int]: ...

    @property
    def step_recorder(self) -> StepRecorder: ...


@runtime_checkable
class StandsIn(Protocol):
    """Wraps another library's hook, under whose name it is reported and checkpointed."""

    wrapped_hook: Hook


# Users' hooks follow these two, perhaps through `__getattr__`, which `isinstance` does not ask.
def is_stateful(hook: object) -> TypeGuard[Stateful]:
    return hasattr(hook, "get_state")


def watches_metric(hook: object) -> TypeGuard[WatchesMetric]:
    return hasattr(hook, "watches")
