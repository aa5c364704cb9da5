"""Checks, before training, that the metrics which hooks and `keep_best` watch will exist.

It also tells them which way each is better.
"""

from t5x_metrics._src.loop.evaluations import Evaluations
from t5x_metrics._src.loop.hooks import ActionMode, Hooks
from t5x_metrics._src.loop.keep_best import BestBy
from t5x_metrics._src.loop.learner import Learner
from t5x_metrics._src.loop.seen import EPOCHS, EXAMPLES
from t5x_metrics._src.metrics.base import Direction, direction_in
from t5x_metrics._src.runs.layout import TRAIN, TRAINING_EVAL


def check_watched_names(
    learner: Learner, evaluations: Evaluations, hooks: Hooks, best: BestBy | None
) -> None:
    """Checks all that can be known without compiling. The tags of inference metrics cannot."""
    tags_by_collection: dict[str, list[str]] = {}
    if best or hooks.uses(ActionMode.TRAIN):
        tags_by_collection[TRAIN] = [*learner.step.window.tags(), EXAMPLES, EPOCHS]
        hooks.check(ActionMode.TRAIN, tags_by_collection)
    if best or hooks.uses(ActionMode.TRAIN_EVAL):
        tags_by_task = {
            task: evaluations.loss_tags(learner.abstract, task)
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
            metrics = learner.step.window.metrics
        else:
            metrics = evaluations.loss_metrics(learner.abstract, task)
        # The trainer defines this tag as what it minimises, in whichever class a model logs it.
        return direction_in(metrics, tag) or ("lower" if tag == "loss" else None)

    hooks.set_directions(declared)
    if best:
        best.set_direction(declared)
