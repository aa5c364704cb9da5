"""Gives T5X's own hooks what ours have: a checked metric name, and state that is saved."""

from typing import Any

from t5x_metrics._src.loop.actions import MetricsByTask, read_scalar
from t5x_metrics._src.step.state import TrainState


class T5XAction:
    """Wraps T5X's `EarlyStoppingAction` or `TerminateOnNanAction`, known by their attributes."""

    def __init__(self, action: Any) -> None:
        self._action = action
        self.watches = action._task, action._metric

    @staticmethod
    def fits(hook: Any) -> bool:
        from_t5x = any(cls.__module__ == "t5x.trainer" for cls in type(hook).__mro__)
        has_names = hasattr(hook, "_task") and hasattr(hook, "_metric")
        return from_t5x and has_names and not hasattr(hook, "get_state")

    def run(self, train_state: TrainState, metrics_by_task: MetricsByTask) -> bool:
        read_scalar(name_of(self), metrics_by_task, *self.watches)  # T5X would only warn.
        return bool(self._action.run(train_state, metrics_by_task))

    def get_state(self) -> list[float]:
        return list(getattr(self._action, "_metric_history", []))

    def set_state(self, state: list[float]) -> None:
        self._action._metric_history = list(state)


def unwrapped(hook: Any) -> Any:
    return hook._action if isinstance(hook, T5XAction) else hook


def name_of(hook: Any) -> str:
    return type(unwrapped(hook)).__name__
