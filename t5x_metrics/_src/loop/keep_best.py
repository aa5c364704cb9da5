"""Which metric ranks a run's checkpoints."""

from collections.abc import Mapping, Sequence

from t5x_metrics._src.loop.actions import (
    ActionMode,
    as_metric_name,
    read_scalar,
    require_watched,
    sign_of,
)
from t5x_metrics._src.loop.evaluations import COLLECTIONS
from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.runs.layout import TRAIN


class BestBy:
    """Reads `(task, metric)` from a run's summaries, preferring inference over loss evaluation.

    The task may name its kind too, as `training_eval/dev` does.
    """

    def __init__(
        self, watched: tuple[str, str], mode: str, tasks: Mapping[ActionMode, Sequence[str]]
    ) -> None:
        self._task, self.metric = as_metric_name("keep_best", watched)
        self._sign = sign_of("keep_best_mode", mode)
        self.name = f"{mode} {self._task}/{self.metric}"
        known = {TRAIN: TRAIN}
        known |= {f"{COLLECTIONS[mode]}/{task}": task for mode in tasks for task in tasks[mode]}
        self.collections = [c for c, task in known.items() if self._task in (c, task)]
        if not self.collections:
            require_watched("`keep_best`", "task", self._task, set(known.values()))

    def scores(self, step: int, latest: Mapping[str, tuple[int, Summary]]) -> dict[str, float]:
        """The score by its name, lower being better, if it was measured at this step."""
        values: Summary = {}
        for collection in self.collections:
            measured_at, summary = latest.get(collection, (None, {}))
            values |= summary if measured_at == step else {}
        if not values:
            return {}
        value = read_scalar("`keep_best`", {self._task: values}, self._task, self.metric)
        return {self.name: self._sign * value}
