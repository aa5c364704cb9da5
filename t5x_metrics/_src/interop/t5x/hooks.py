"""Lets `train` take T5X's own hooks, with a checked metric name and state that is saved.

The loop knows nothing of T5X, so the public `train` is the one at the end of this file.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from t5x_metrics._src.interop.t5x import internals
from t5x_metrics._src.loop import train as loop
from t5x_metrics._src.loop.hooks import (
    ActionMode,
    Actions,
    Hook,
    MetricsByTask,
    bound_hooks,
    read_scalar,
)
from t5x_metrics._src.step.state import TrainState

P = ParamSpec("P")
R = TypeVar("R")
_T5X_MODULE = "t5x.trainer"


class T5XAction:
    """Wraps T5X's `EarlyStoppingAction` or `TerminateOnNanAction`."""

    def __init__(self, action: Hook, watches: tuple[str, str]) -> None:
        self.wrapped_hook = action
        self.watches = watches
        self.detects_divergence = internals.comes_from(_T5X_MODULE, action, "TerminateOnNanAction")

    def run(self, train_state: TrainState, metrics_by_task: MetricsByTask) -> bool:
        name = type(self.wrapped_hook).__name__
        read_scalar(name, metrics_by_task, *self.watches)  # T5X would only warn.
        return bool(self.wrapped_hook.run(train_state, metrics_by_task))

    def get_state(self) -> list[float]:
        return internals.metric_history(self.wrapped_hook)

    def set_state(self, state: list[float]) -> None:
        internals.set_metric_history(self.wrapped_hook, state)


def adapt_actions(actions: Actions | None) -> dict[ActionMode, list[Hook]]:
    adapted: dict[ActionMode, list[Hook]] = {mode: [] for mode in ActionMode}
    for mode, hook in bound_hooks(actions):
        adapted[mode].append(_adapt(hook))
    return adapted


def _adapt(hook: Hook) -> Hook:
    """A subclass that saves its own state is left as it is."""
    if not internals.comes_from(_T5X_MODULE, hook) or hasattr(hook, "get_state"):
        return hook
    watches = internals.watched_metric(hook)
    return hook if watches is None else T5XAction(hook, watches)


def _taking_t5x_hooks(function: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(function, assigned=("__name__", "__qualname__", "__doc__", "__annotations__"))
    def adapted(*args: Any, **kwargs: Any) -> R:
        kwargs["actions"] = adapt_actions(kwargs.get("actions"))
        return function(*args, **kwargs)

    # gin finds the names of positional arguments without following `__wrapped__`.
    adapted.__signature__ = inspect.signature(function)  # type: ignore[attr-defined]
    return adapted


train = _taking_t5x_hooks(loop.train)
