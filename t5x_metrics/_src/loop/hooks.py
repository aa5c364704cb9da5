"""Runs a set of hooks: on process 0, for all processes."""

import collections
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

from t5x_metrics._src.base.encoding import decode, encode
from t5x_metrics._src.base.processes import on_first_process
from t5x_metrics._src.interop.t5x.hooks import T5XAction, name_of, unwrapped
from t5x_metrics._src.loop.actions import (
    ActionMode,
    MetricsByTask,
    NonFiniteGuard,
    ProfilerAction,
    require_watched,
)
from t5x_metrics._src.step.state import TrainState

Actions = Mapping[Any, Sequence[Any]]  # By `ActionMode`, or by its name.


class Hooks:
    def __init__(self, actions: Actions | None) -> None:
        self._by_mode: dict[ActionMode, list[Any]] = {mode: [] for mode in ActionMode}
        if not isinstance(actions or {}, Mapping):
            raise TypeError("`actions` must be a dict by mode, like {'TRAIN_EVAL': [hook]}.")
        for key, hooks in (actions or {}).items():
            name = str(getattr(key, "name", key))
            if name not in ActionMode.__members__:
                raise ValueError(f"{name!r} is no hook mode. Use TRAIN, TRAIN_EVAL or INFER_EVAL.")
            for hook in hooks if isinstance(hooks, list | tuple) else [hooks]:
                _check_hook(name, hook)
                self._by_mode[ActionMode[name]].append(
                    T5XAction(hook) if T5XAction.fits(hook) else hook
                )
        training = self._by_mode[ActionMode.TRAIN]
        self.skips_non_finite = any(isinstance(hook, NonFiniteGuard) for hook in training)
        self._profilers = [hook for hook in training if isinstance(hook, ProfilerAction)]
        self._by_mode[ActionMode.TRAIN] = [hook for hook in training if hook not in self._profilers]
        encode(self.get_state())  # Refuses now what a checkpoint could not store.

    def uses(self, mode: ActionMode) -> bool:
        return bool(self._by_mode[mode])

    def check(self, mode: ActionMode, tags_by_task: Mapping[str, Collection[str] | None]) -> None:
        """Checks the names that hooks watch. Tags that are not known yet are `None`."""
        for hook in self._by_mode[mode]:
            watcher = f"{name_of(hook)} under {mode.name}"
            if not tags_by_task:
                raise ValueError(
                    f"{watcher} would never run: this run has no such evaluation. "
                    "Give it evaluation data, or bind the hook under another mode."
                )
            if hasattr(hook, "watches"):
                task, metric = hook.watches
                require_watched(watcher, "task", task, tags_by_task)
                if (tags := tags_by_task[task]) is not None:
                    require_watched(watcher, "metric", metric, tags)

    def run(self, state: TrainState, metrics: Mapping[ActionMode, MetricsByTask]) -> str | None:
        """Runs every hook of these modes, and names the first that asks to stop."""
        hooks = [(hook, mode) for mode in metrics for hook in self._by_mode[mode]]

        def run_all() -> str | None:
            before = encode(self.get_state())
            try:
                stopping = [hook for hook, mode in hooks if hook.run(state, metrics[mode])]
            except Exception:  # A resumed run will show them these metrics again.
                self.set_state(decode(before))
                raise
            return name_of(stopping[0]) if stopping else None

        return on_first_process(run_all) if hooks else None

    def watches_for_nans(self, name: str | None) -> bool:
        """By class names, which T5X's hook shares with ours."""
        hooks = [hook for bound in self._by_mode.values() for hook in bound]
        named = [unwrapped(hook) for hook in hooks if name_of(hook) == name]
        classes = {cls.__name__ for hook in named for cls in type(hook).__mro__}
        return bool({name, *classes} & {"NonFiniteGuard", "TerminateOnNanAction"})

    def profile(self, step: int | None, pause: Callable[[], Any], may_start: bool = True) -> None:
        """Starts or stops recording before `step`, once `pause` has let the earlier ones finish."""
        for profiler in self._profilers:
            wanted = step is not None and step in profiler.steps
            if wanted != profiler._recording and (may_start or not wanted):
                with pause():
                    profiler._record(wanted)

    def get_state(self) -> dict[str, Any]:
        return {name: hook.get_state() for name, hook in self._stateful().items()}

    def set_state(self, states: Mapping[str, Any]) -> None:
        for name, hook in self._stateful().items():
            if name in states:
                hook.set_state(states[name])

    def _stateful(self) -> dict[str, Any]:
        """By a name that survives adding or removing other hooks."""
        seen: collections.Counter[str] = collections.Counter()
        named = {}
        for mode, hooks in self._by_mode.items():
            for hook in hooks:
                name = "/".join([mode.name, name_of(hook), *getattr(hook, "watches", ())])
                seen[name] += 1
                if hasattr(hook, "get_state"):
                    named[f"{name}/{seen[name]}"] = hook
        return named


def _check_hook(mode: str, hook: Any) -> None:
    if isinstance(hook, type) or not callable(getattr(hook, "run", None)):
        raise TypeError(
            f"{hook!r} under {mode} is no hook object. "
            "In gin, write `@EarlyStoppingAction()`, with the `@` and the brackets."
        )
    name = type(hook).__name__
    if hasattr(hook, "get_state") != hasattr(hook, "set_state"):
        raise TypeError(f"{name} needs both `get_state` and `set_state` to be checkpointed.")
    if isinstance(hook, NonFiniteGuard | ProfilerAction) and mode != "TRAIN":
        raise ValueError(f"{name} acts on training steps. Bind it under TRAIN, not {mode}.")
