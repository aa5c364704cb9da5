"""At which steps a run logs, evaluates and saves."""

import dataclasses

from t5x_metrics._src.base.arguments import require_count


@dataclasses.dataclass(frozen=True)
class Schedule:
    """No period needs to divide another, and everything is due at the last step."""

    train_steps: int
    stats_period: int
    eval_period: int | None
    checkpoint_period: int | None
    eval_at_start: bool

    def __post_init__(self) -> None:
        require_count("train_steps", self.train_steps, least=0)
        require_count("stats_period", self.stats_period)
        if self.eval_period is not None:
            require_count("eval_period", self.eval_period)
        if self.checkpoint_period is not None:
            require_count("checkpoint_period", self.checkpoint_period)

    def logs_at(self, step: int) -> bool:
        return self._is_due(self.stats_period, step)

    def evaluates_at(self, step: int) -> bool:
        return self._is_due(self.eval_period, step) or (self.eval_at_start and step == 0)

    def saves_at(self, step: int) -> bool:
        return self._is_due(self.checkpoint_period, step)

    def _is_due(self, period: int | None, step: int) -> bool:
        if step == self.train_steps:
            return True
        return period is not None and step > 0 and step % period == 0
