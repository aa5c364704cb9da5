"""At which steps a run logs, evaluates, saves and ends."""

import dataclasses

from t5x_metrics._src.base.arguments import require_count
from t5x_metrics._src.loop.progress import Status


@dataclasses.dataclass(frozen=True)
class Schedule:
    """No period needs to divide another, and everything is due at the last step.

    With `epochs`, the last step is the one that uses the data up, and `expected_steps` a forecast.
    """

    train_steps: int | None
    epochs: int | None
    stats_period: int
    eval_period: int | None
    checkpoint_period: int | None
    eval_at_start: bool
    expected_steps: int | None = None

    def __post_init__(self) -> None:
        if (self.train_steps is None) == (self.epochs is None):
            raise ValueError(
                "Give either `train_steps` or `epochs` (TRAIN_STEPS, EPOCHS), and leave the other "
                f"`None`. They are {self.train_steps!r} and {self.epochs!r}."
            )
        if self.train_steps is not None:
            require_count("train_steps", self.train_steps, least=0)
        require_count("stats_period", self.stats_period)
        for name in ("epochs", "eval_period", "checkpoint_period"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))

    def is_over(self, status: Status) -> bool:
        if self.train_steps is not None:
            return status.step >= self.train_steps
        return status.ended_epochs >= (self.epochs or 0)

    def logs(self, status: Status) -> bool:
        return self._is_due(self.stats_period, status)

    def evaluates(self, status: Status) -> bool:
        return self._is_due(self.eval_period, status) or (self.eval_at_start and status.step == 0)

    def saves(self, status: Status) -> bool:
        return self._is_due(self.checkpoint_period, status)

    def reach_of_a_kill(self, saved_step: int) -> float:
        """One save may be under way as training comes to the next, which waits for it."""
        last_step = float("inf") if self.expected_steps is None else self.expected_steps
        return min(saved_step + 2 * (self.checkpoint_period or last_step), last_step)

    def _is_due(self, period: int | None, status: Status) -> bool:
        if status.step == self.train_steps or status.ended_epochs == self.epochs:
            return True
        return period is not None and status.step > 0 and status.step % period == 0
