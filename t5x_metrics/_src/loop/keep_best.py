"""The metrics that `keep_best` and hooks watch: whether a run logs them, and their direction."""

from collections.abc import Callable, Collection, Mapping

from t5x_metrics._src.base.processes import on_first_process
from t5x_metrics._src.loop.evaluations import COLLECTIONS, Evaluations
from t5x_metrics._src.loop.hooks import (
    ActionMode,
    Hooks,
    as_metric_name,
    choose_mode,
    read_scalar,
    require_watched,
    sign_of,
)
from t5x_metrics._src.loop.progress import EPOCHS, EXAMPLES
from t5x_metrics._src.loop.trainer import Trainer
from t5x_metrics._src.metrics.base import Direction, direction_in
from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.runs.layout import INFERENCE_EVAL, TRAIN, TRAINING_EVAL

_WATCHER = "`keep_best`"
Latest = Mapping[str, tuple[int, Summary]]  # By collection, the latest summary with its step.


class BestBy:
    """Reads `(task, metric)` from a run's summaries, preferring inference over loss evaluation.

    The task may name its kind too, as `training_eval/dev` does.
    """

    def __init__(
        self, watched: tuple[str, str], mode: str | None, evaluations: Evaluations
    ) -> None:
        self._task, self._metric = as_metric_name("keep_best", watched)
        self._mode = mode
        if mode is not None:
            sign_of("keep_best_mode", mode)
        task_of = {TRAIN: TRAIN}
        for kind, names in evaluations.tasks.items():
            task_of |= {f"{COLLECTIONS[kind]}/{name}": name for name in names}
        name = self._task.removeprefix(f"{INFERENCE_EVAL}/")
        if evaluations.has_unnamed_tasks and name != TRAIN and "/" not in name:
            task_of[f"{INFERENCE_EVAL}/{name}"] = name
        self._collections = [
            collection for collection, task in task_of.items() if self._task in (collection, task)
        ]
        if not self._collections:
            require_watched(_WATCHER, "task", self._task, set(task_of.values()))
        self.task = task_of[self._collections[0]]
        self.ranks_by_training = self._collections == [TRAIN]

    @property
    def name(self) -> str:
        """As in `max dev/accuracy`. Without a mode of the user's, call `set_direction` first."""
        return f"{self._mode} {self._task}/{self._metric}"

    def set_direction(self, declared: Callable[[ActionMode, str, str], Direction | None]) -> None:
        """A tag has one direction in a task, whichever kind of evaluation declares it."""
        kinds = {TRAIN: ActionMode.TRAIN} | {name: kind for kind, name in COLLECTIONS.items()}
        found = (
            declared(kinds[collection.partition("/")[0]], self.task, self._metric)
            for collection in reversed(self._collections)
        )
        direction = next(filter(None, found), None)
        self._mode = choose_mode("keep_best_mode", self._mode, self._metric, direction)

    def check(self, tags_by_collection: Mapping[str, Collection[str]]) -> None:
        """Checks the metric's name, unless it may be in a collection whose tags are not known."""
        if all(collection in tags_by_collection for collection in self._collections):
            tags = tags_by_collection[self._collections[0]]
            require_watched(_WATCHER, "metric", self._metric, tags)

    def scores(self, step: int, latest: Latest) -> dict[str, float]:
        """Process 0's score by its name, lower being better, if it was measured at this step."""
        return on_first_process(lambda: self._read(step, latest))

    def _read(self, step: int, latest: Latest) -> dict[str, float]:
        values: Summary = {}
        for collection in self._collections:
            measured_at, summary = latest.get(collection, (None, {}))
            if measured_at == step:
                values |= summary
        if not values:
            if not self.ranks_by_training:  # A function has not returned that task.
                known = [collection.rpartition("/")[2] for collection in latest]
                require_watched(_WATCHER, "task", self.task, known)
            return {}
        value = read_scalar(_WATCHER, {self._task: values}, self._task, self._metric)
        return {self.name: sign_of("keep_best_mode", str(self._mode)) * value}


def check_watched_names(
    trainer: Trainer, evaluations: Evaluations, hooks: Hooks, best: BestBy | None
) -> None:
    """Checks all that can be known without compiling. The tags of inference metrics cannot."""
    tags_by_collection: dict[str, list[str]] = {}
    if best or hooks.uses(ActionMode.TRAIN):
        tags_by_collection[TRAIN] = [*trainer.compiled.window.tags(), EXAMPLES, EPOCHS]
        hooks.check(ActionMode.TRAIN, tags_by_collection)
    if best or hooks.uses(ActionMode.TRAIN_EVAL):
        tags_by_task = {
            task: evaluations.loss_tags(trainer.states.abstract, task)
            for task in evaluations.tasks[ActionMode.TRAIN_EVAL]
        }
        hooks.check(ActionMode.TRAIN_EVAL, tags_by_task)
        for task, tags in tags_by_task.items():
            if tags is not None:
                tags_by_collection[f"{TRAINING_EVAL}/{task}"] = tags
    if not evaluations.has_unnamed_tasks:
        hooks.check(ActionMode.INFER_EVAL, dict.fromkeys(evaluations.tasks[ActionMode.INFER_EVAL]))
    if best:
        best.check(tags_by_collection)

    def declared(kind: ActionMode, task: str, tag: str) -> Direction | None:
        if kind is ActionMode.INFER_EVAL:
            return evaluations.inference_direction(task, tag)
        if kind is ActionMode.TRAIN:
            metrics = trainer.compiled.window.metrics
        else:
            metrics = evaluations.loss_metrics(trainer.states.abstract, task)
        # The trainer defines this tag as what it minimises, in whichever class a model logs it.
        return direction_in(metrics, tag) or ("lower" if tag == "loss" else None)

    hooks.set_directions(declared)
    if best:
        best.set_direction(declared)
