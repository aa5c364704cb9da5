"""The best checkpoint of a run."""

import contextlib
import json
import math
from collections.abc import Iterable
from typing import NamedTuple

from t5x_metrics._src.reports.evaluations import Evaluation
from t5x_metrics._src.runs.named_steps import best_checkpoint
from t5x_metrics._src.runs.reading import ByStep, Run
from t5x_metrics._src.scoring.estimates import Estimate, from_tags_with_errors
from t5x_metrics._src.writers.format import name_in_table


class BestStep(NamedTuple):
    """`estimates` holds the metric at each step where it was logged."""

    step: int
    ranked_by: str
    is_kept: bool
    estimates: dict[int, Estimate]


def best_step(run: Run, evaluations: Iterable[Evaluation]) -> BestStep | None:
    """The one that `keep_best` kept, or else the best evaluated one by the first named metric."""
    if _is_ranked(run):
        with contextlib.suppress(ValueError):  # All scores are NaN, or a checkpoint is damaged.
            return _kept(run)
    for evaluation in evaluations:
        for tag in evaluation.tags:
            if metric := evaluation.named_metric(tag):
                title = f"{evaluation.task}: {name_in_table(tag, of_answers=True)}"
                by_step = run.inferences[evaluation.task]
                return _best_evaluated(by_step, tag, title, metric.higher_is_better)
    for task, by_step in run.losses.items():
        return _best_evaluated(by_step, "loss", f"{task}: loss", higher_is_better=False)
    return None


def _is_ranked(run: Run) -> bool:
    """A quick look, since reading the checkpoints properly imports JAX."""
    for path in run.folder.glob("checkpoints/*/progress.json"):
        with contextlib.suppress(OSError, ValueError):
            if json.loads(path.read_bytes()).get("scores"):
                return True
    return False


def _kept(run: Run) -> BestStep:
    step, score_name = best_checkpoint(run.folder)
    _, _, watched = score_name.partition(" ")
    for kind, by_task in [("inference_eval", run.inferences), ("training_eval", run.losses)]:
        for task, by_step in by_task.items():
            tag = watched.removeprefix(f"{kind}/").removeprefix(f"{task}/")
            if tag != watched and tag in (values := by_step.get(step, {})):
                name = name_in_table(tag, of_answers=by_task is run.inferences, beside=values)
                return BestStep(step, f"{task}: {name}", True, _estimates(by_step, tag))
    return BestStep(step, watched, True, {})


def _best_evaluated(
    by_step: ByStep, tag: str, title: str, higher_is_better: bool
) -> BestStep | None:
    estimates = _estimates(by_step, tag)
    values = {step: value for step, (value, _) in estimates.items() if math.isfinite(value)}
    if len(values) < 2:
        return None
    choose = max if higher_is_better else min
    return BestStep(choose(values, key=values.__getitem__), title, False, estimates)


def _estimates(by_step: ByStep, tag: str) -> dict[int, Estimate]:
    logged = {step: from_tags_with_errors(values) for step, values in by_step.items()}
    return {step: estimates[tag] for step, estimates in logged.items() if tag in estimates}
