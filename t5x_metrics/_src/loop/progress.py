"""What a checkpoint holds, besides the train state and the position in the data."""

import dataclasses
from collections.abc import Hashable, Mapping
from typing import Any

from t5x_metrics._src.loop.hooks.runner import Hooks
from t5x_metrics._src.step.window import Window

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
    """

    step: int = 0
    evaluated_step: int | None = None
    stopped_by: str | None = None
    diverged: bool = False
    scores: dict[str, float] = dataclasses.field(default_factory=dict)

    def advance(self) -> None:
        self.step += 1
        self.scores = {}

    def get_state(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.step = state["step"]
        self.evaluated_step = state["evaluated_step"]
        self.stopped_by = state["stopped_by"]
        self.diverged = state.get("diverged", self.stopped_by in _DIVERGED_IN_VERSION_1)
        self.scores = dict(state["scores"])


@dataclasses.dataclass(frozen=True)
class Progress:
    """The parts of `progress.json`, each of which saves and restores itself."""

    status: Status
    hooks: Hooks
    window: Window

    def get_state(self) -> dict[str, Any]:
        """Call while the window is paused."""
        state = self.status.get_state()
        state["hooks"] = self.hooks.get_state()
        state["window"] = self.window.get_state()
        return state

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.status.set_state(state)
        self.hooks.set_state(state["hooks"])
        self.window.set_state(state["window"])

    @property
    def point(self) -> Hashable:
        """Changes with each step, summary and evaluation, and so with whatever there is to save."""
        return self.status.step, self.window.steps, self.status.evaluated_step
