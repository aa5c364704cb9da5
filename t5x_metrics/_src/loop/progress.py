"""What a checkpoint holds, besides the train state and the position in the data."""

import dataclasses
import logging
import zlib
from collections.abc import Hashable, Mapping
from typing import Any

import jax

from t5x_metrics._src.base.batches import batch_size, to_host
from t5x_metrics._src.base.processes import gather
from t5x_metrics._src.loop.hooks import Hooks
from t5x_metrics._src.loop.seen import Seen
from t5x_metrics._src.sharding.placement import Placement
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


def digests_of_lists(sources: Mapping[str, Any], placement: Placement) -> dict[str, str]:
    """Of the rows of each list of batches, whatever their order and their split.

    A function or a loader is not read for this: it may draw its rows anew each time.
    """
    sums = {task: 0 for task, source in sources.items() if isinstance(source, list | tuple)}
    for task in sums:
        for batch in map(to_host, sources[task]):
            columns = [leaf for leaf in jax.tree.leaves(batch) if leaf.shape]
            for row in range(batch_size(batch)):
                sums[task] += zlib.crc32(b"".join(column[row].tobytes() for column in columns))
    shard, _ = placement.data_shard
    shards = dict(gather((shard, sums))).values()  # Several processes may read one.
    return {task: str(sum(own.get(task, 0) for own in shards)) for task in sums}


class EvaluationData:
    """Notices other examples under a task's name, whose scores do not compare with earlier ones.

    Args:
      digests: by task, or like `dev/extract` by a setting that its scores depend on.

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
        keys = [key for key, now in self._digests.items() if earlier.get(key, now) != now]
        changed = list(dict.fromkeys(key.partition("/")[0] for key in keys))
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
