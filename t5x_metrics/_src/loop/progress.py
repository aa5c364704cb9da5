"""What a checkpoint holds, besides the train state and the position in the data."""

import dataclasses
import logging
from collections.abc import Hashable, Mapping
from typing import Any

from t5x_metrics._src.loop.hooks.runner import Hooks
from t5x_metrics._src.loop.seen import Seen
from t5x_metrics._src.step.window import Window

_logger = logging.getLogger(__name__)
# Format version 1 stored only the name of the hook that stopped a run.
_DIVERGED_IN_VERSION_1 = ("NonFiniteGuard", "TerminateOnNanAction")


@dataclasses.dataclass
class Status:
    """Where a run stands. Stored checkpoints have these fields' names.

    Attributes:
      step: how many steps were dispatched.
      evaluated_step: the latest step whose evaluation is complete.
      stopped_by: the name of the hook that ended the run.
      diverged: whether that hook watches for NaNs.
      scores: what `keep_best` has measured at this step.
      ended_epochs: the run's `epochs`, if this step has used their data up, and else 0.
    """

    step: int = 0
    evaluated_step: int | None = None
    stopped_by: str | None = None
    diverged: bool = False
    scores: dict[str, float] = dataclasses.field(default_factory=dict)
    ended_epochs: int = 0

    def advance(self) -> None:
        self.step += 1
        self.scores, self.ended_epochs = {}, 0

    def get_state(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.step = state["step"]
        self.evaluated_step = state["evaluated_step"]
        self.stopped_by = state["stopped_by"]
        self.diverged = state.get("diverged", self.stopped_by in _DIVERGED_IN_VERSION_1)
        self.scores = dict(state["scores"])
        self.ended_epochs = state.get("ended_epochs", 0)


class EvaluationData:
    """Notices other examples under a task's name, whose scores do not compare with earlier ones.

    Attributes:
      changed_after: by task, the last step that was evaluated on each earlier set of examples.
    """

    def __init__(self, digests: Mapping[str, str]) -> None:
        self._digests = dict(digests)
        self.changed_after: dict[str, list[int]] = {}

    def get_state(self) -> dict[str, Any]:
        return {"digests": self._digests, "changed_after": self.changed_after}

    def set_state(self, state: Mapping[str, Any], evaluated_step: int | None) -> list[str]:
        """Returns the tasks that have changed since that step."""
        self.changed_after = {task: list(steps) for task, steps in state["changed_after"].items()}
        earlier = state["digests"]
        changed = [task for task, now in self._digests.items() if earlier.get(task, now) != now]
        self._digests = {**earlier, **self._digests}  # A task may be left out for a while.
        if evaluated_step is None:
            return []
        for task in changed:
            self.changed_after.setdefault(task, []).append(evaluated_step)
            _logger.warning(
                "The examples of %r, or their limits, have changed since step %d. Its scores are "
                "not compared with those up to there, by `keep_best` or by a hook.",
                task,
                evaluated_step,
            )
        return changed


@dataclasses.dataclass(frozen=True)
class Progress:
    """The parts of `progress.json`, each of which saves and restores itself."""

    status: Status
    hooks: Hooks
    window: Window
    evaluation_data: EvaluationData
    seen: Seen

    def get_state(self) -> dict[str, Any]:
        """Call while the window is paused."""
        state = self.status.get_state()
        state["hooks"] = self.hooks.get_state()
        state["window"] = self.window.get_state()
        state["evaluation_data"] = self.evaluation_data.get_state()
        state["examples"] = self.seen.get_state()
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.status.set_state(state)
        changed: list[str] = []
        if "evaluation_data" in state:  # Format version 1 has none.
            data = state["evaluation_data"]
            changed = self.evaluation_data.set_state(data, self.status.evaluated_step)
        self.hooks.set_state(state["hooks"], except_watching=changed)
        self.window.set_state(state["window"])
        self.seen.set_state(state.get("examples"))  # Format version 1 has none.

    @property
    def point(self) -> Hashable:
        """Changes with each step, summary and evaluation, and so with whatever there is to save."""
        status = self.status
        return status.step, self.window.steps, status.evaluated_step, status.ended_epochs
