"""Stops a run whose metric no longer improves."""

import itertools
import math

from t5x_metrics._src.base.arguments import require_count, require_number
from t5x_metrics._src.loop.hooks.base import BaseAction, MetricsByTask
from t5x_metrics._src.loop.hooks.watching import as_metric_name, choose_mode, read_scalar, sign_of
from t5x_metrics._src.metrics.base import Direction
from t5x_metrics._src.step.state import TrainState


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

    _against = "previous"  # For a hook that release 0.1 pickled.
    _mode: str | None = None  # As given. Such a hook has only its `_sign`.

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

    def set_direction(self, declared: Direction | None) -> None:
        """Takes the direction that the watched metric declares. `train` calls it."""
        if self._mode or not self._sign:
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
