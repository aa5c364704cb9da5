"""What a hook is, the metric that it watches, and how the loop runs a set of them."""

import abc
import collections
import contextlib
import difflib
import enum
import inspect
import logging
from collections.abc import Callable, Collection, Container, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeGuard, runtime_checkable

import clu.values

from t5x_metrics._src.base.encoding import decode, encode
from t5x_metrics._src.base.processes import on_first_process
from t5x_metrics._src.metrics.base import Direction
from t5x_metrics._src.step.state import TrainState
from t5x_metrics._src.writers.writer import Writer

_logger = logging.getLogger(__name__)
MetricsByTask = Mapping[str, Mapping[str, clu.values.Value]]
_MODES = {"lower": "min", "higher": "max"}
Pause = Callable[[], contextlib.AbstractContextManager[None]]  # Lets the dispatched steps finish.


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


# Users' hooks follow these two, perhaps through `__getattr__`, which `isinstance` does not ask.
def is_stateful(hook: object) -> TypeGuard[Stateful]:
    return hasattr(hook, "get_state")


def watches_metric(hook: object) -> TypeGuard[WatchesMetric]:
    return hasattr(hook, "watches")


def as_metric_name(name: str, value: object) -> tuple[str, str]:
    if not (isinstance(value, tuple | list) and [type(part) for part in value] == [str, str]):
        raise ValueError(f"`{name}` must be `(task, metric)`, like ('dev', 'loss'), not {value!r}.")
    return value[0], value[1]


def sign_of(name: str, mode: str) -> int:
    """The factor that makes lower better."""
    if mode not in ("min", "max"):
        raise ValueError(f"`{name}` must be 'min' or 'max', not {mode!r}.")
    return 1 if mode == "min" else -1


def choose_mode(argument: str, mode: str | None, metric: str, declared: Direction | None) -> str:
    """Returns the user's `mode`, or else the one that the metric declares."""
    if mode is None and declared is None:
        raise ValueError(
            f"No metric of that task declares whether a higher or a lower {metric!r} is better. "
            f"If the name is right, set `{argument}` to 'max' or 'min'."
        )
    if declared is None or mode == _MODES[declared]:
        return str(mode)
    if mode is not None:
        _logger.warning(
            "`%s` is %r, but a %s %r is better, so the worst counts as the best. Did you mean %r?",
            argument,
            mode,
            declared,
            metric,
            _MODES[declared],
        )
    return mode or _MODES[declared]


def require_watched(watcher: str, kind: str, name: str, known: Collection[str]) -> None:
    if name in known:
        return
    message = f"{watcher} watches the {kind} {name!r}, which does not exist. "
    if close := difflib.get_close_matches(name, known, n=1):
        message += f"Did you mean {close[0]!r}? "
    listed = ", ".join(sorted({_abbreviate(tag) for tag in known}))
    raise ValueError(f"{message}The {kind}s are: {listed or 'none'}.")


def _abbreviate(tag: str) -> str:
    """Lists a statistic of every parameter once."""
    return f"{tag.partition('/')[0]}/..." if tag.startswith("weight_") else tag


def read_scalar(watcher: str, metrics_by_task: MetricsByTask, task: str, metric: str) -> float:
    require_watched(watcher, "task", task, metrics_by_task)
    require_watched(watcher, "metric", metric, metrics_by_task[task])
    value = metrics_by_task[task][metric]
    number = getattr(value, "value", value)
    if isinstance(number, str) or getattr(number, "size", 1) != 1:
        raise TypeError(f"{watcher} watches {metric!r}, a {type(value).__name__}; choose a scalar.")
    return float(number)


class Stop(NamedTuple):
    """A hook's decision to end the run."""

    hook_name: str
    diverged: bool


class Hooks:
    """A run's hooks by mode. It knows them only by the protocols above."""

    def __init__(self, actions: Actions | None) -> None:
        self._by_mode: dict[ActionMode, list[Hook]] = {mode: [] for mode in ActionMode}
        self._recording_hooks: list[RecordsSteps] = []
        self.skips_non_finite = False
        for mode, hook in bound_hooks(actions):
            if isinstance(hook, SkipsNonFinite) and hook.skips_non_finite:
                self.skips_non_finite = True
            if isinstance(hook, RecordsSteps):
                self._recording_hooks.append(hook)
            else:
                self._by_mode[mode].append(hook)
        encode(self.get_state())  # Refuses now what a checkpoint could not store.

    def uses(self, mode: ActionMode) -> bool:
        return bool(self._by_mode[mode])

    def check(self, mode: ActionMode, tags_by_task: Mapping[str, Collection[str] | None]) -> None:
        """Checks the names that hooks watch. Tags that are not known yet are `None`."""
        for hook in self._by_mode[mode]:
            watcher = f"{_name_of(hook)} under {mode.name}"
            if not tags_by_task:
                raise ValueError(
                    f"{watcher} would never run: this run has no such evaluation. "
                    "Give it evaluation data, or bind the hook under another mode."
                )
            if watches_metric(hook):
                task, metric = hook.watches
                require_watched(watcher, "task", task, tags_by_task)
                if (tags := tags_by_task[task]) is not None:
                    require_watched(watcher, "metric", metric, tags)

    def set_directions(self, declared: Callable[[ActionMode, str, str], Direction | None]) -> None:
        """`declared` takes a hook's mode, task and metric."""
        for mode, hooks in self._by_mode.items():
            for hook in hooks:
                if isinstance(hook, NeedsDirection):
                    hook.set_direction(declared(mode, *hook.watches))

    def run(
        self, state: TrainState, metrics: Mapping[ActionMode, MetricsByTask], writer: Writer
    ) -> Stop | None:
        """Runs every hook of these modes, and reports the first that asks to stop."""
        hooks = [(hook, mode) for mode in metrics for hook in self._by_mode[mode]]
        if not hooks:
            return None

        def run_all() -> Stop | None:
            before = encode(self.get_state())
            try:
                stopping = [
                    hook for hook, mode in hooks if _run(hook, state, metrics[mode], writer)
                ]
            except Exception:  # A resumed run will show them these metrics again.
                self.set_state(decode(before))
                raise
            if not stopping:
                return None
            first = stopping[0]
            diverged = isinstance(first, DetectsDivergence) and first.detects_divergence
            return Stop(_name_of(first), diverged)

        return on_first_process(run_all)

    def switch_recorders(self, next_step: int, pause: Pause) -> None:
        """Has exactly those recorders on that want the next step."""
        self.stop_recorders(pause, unless_wanting=next_step)
        for hook in self._recording_hooks:
            if next_step in hook.steps and not hook.step_recorder.is_recording:
                with pause():
                    hook.step_recorder.start()

    def stop_recorders(self, pause: Pause, unless_wanting: int | None = None) -> None:
        """Stops all recorders, or all but those that want the step `unless_wanting`."""
        for hook in self._recording_hooks:
            goes_on = unless_wanting is not None and unless_wanting in hook.steps
            if hook.step_recorder.is_recording and not goes_on:
                with pause():
                    hook.step_recorder.stop()

    def get_state(self) -> dict[str, Any]:
        return {name: hook.get_state() for name, hook in self._stateful().items()}

    def set_state(self, states: Mapping[str, Any], except_watching: Collection[str] = ()) -> None:
        """A hook that watches one of those tasks keeps the state that it has."""
        for name, hook in self._stateful().items():
            starts_anew = watches_metric(hook) and hook.watches[0] in except_watching
            if name in states and not starts_anew:
                hook.set_state(states[name])

    def _stateful(self) -> dict[str, Stateful]:
        """By a name that survives adding or removing other hooks."""
        seen: collections.Counter[str] = collections.Counter()
        named: dict[str, Stateful] = {}
        for mode, hooks in self._by_mode.items():
            for hook in hooks:
                watched = hook.watches if watches_metric(hook) else ()
                name = "/".join([mode.name, _name_of(hook), *watched])
                seen[name] += 1
                if is_stateful(hook):
                    named[f"{name}/{seen[name]}"] = hook
        return named


def bound_hooks(actions: Actions | None) -> list[tuple[ActionMode, Hook]]:
    """Checks `train`'s argument, and lists each hook with its mode."""
    if not actions:
        return []
    if not isinstance(actions, Mapping):
        raise TypeError("`actions` must be a dict by mode, like {'TRAIN_EVAL': [hook]}.")
    bound = []
    for key, value in actions.items():
        name = str(getattr(key, "name", key))
        if name not in ActionMode.__members__:
            raise ValueError(f"{name!r} is no hook mode. Use TRAIN, TRAIN_EVAL or INFER_EVAL.")
        mode = ActionMode[name]
        hooks: Any = value if isinstance(value, list | tuple) else [value]
        for hook in hooks:
            _check_hook(mode, hook)
            bound.append((mode, _T5XAction(hook) if _is_t5xs(hook) else hook))
    return bound


def acts_on_steps(hook_or_class: object) -> bool:
    return isinstance(hook_or_class, ActsOnSteps) and hook_or_class.acts_on_steps


def _run(hook: Hook, state: TrainState, metrics: MetricsByTask, writer: Writer) -> bool:
    run: Callable[..., bool] = hook.run
    if "writer" in inspect.signature(run).parameters:
        return run(state, metrics, writer=writer)
    return run(state, metrics)


def _check_hook(mode: ActionMode, hook: object) -> None:
    if isinstance(hook, type) or not callable(getattr(hook, "run", None)):
        raise TypeError(
            f"{hook!r} under {mode.name} is no hook object. "
            "In gin, write `@EarlyStoppingAction()`, with the `@` and the brackets."
        )
    name = _name_of(hook)
    if hasattr(hook, "get_state") != hasattr(hook, "set_state"):
        raise TypeError(f"{name} needs both `get_state` and `set_state` to be checkpointed.")
    if acts_on_steps(hook) and mode is not ActionMode.TRAIN:
        raise ValueError(f"{name} acts on training steps. Bind it under TRAIN, not {mode.name}.")


def _name_of(hook: object) -> str:
    return type(hook.action if isinstance(hook, _T5XAction) else hook).__name__


class _T5XAction:
    """T5X's `EarlyStoppingAction` or `TerminateOnNanAction`, with a checked name and saved state.

    T5X keeps both private, and has no releases to bound, so tests/t5x_plugin checks these uses.
    """

    def __init__(self, action: Any) -> None:
        self.action, self.watches = action, (action._task, action._metric)
        self.detects_divergence = "TerminateOnNanAction" in _t5x_classes(action)

    def run(self, train_state: TrainState, metrics_by_task: MetricsByTask) -> bool:
        read_scalar(_name_of(self), metrics_by_task, *self.watches)  # T5X would only warn.
        return bool(self.action.run(train_state, metrics_by_task))

    def get_state(self) -> list[float]:
        return list(getattr(self.action, "_metric_history", []))

    def set_state(self, state: list[float]) -> None:
        self.action._metric_history = list(state)


def _is_t5xs(hook: object) -> bool:
    """A subclass that saves its own state is left as it is."""
    watches = hasattr(hook, "_task") and hasattr(hook, "_metric")
    return watches and bool(_t5x_classes(hook)) and not is_stateful(hook)


def _t5x_classes(hook: object) -> list[str]:
    return [cls.__name__ for cls in type(hook).__mro__ if cls.__module__ == "t5x.trainer"]
