"""What the report says: estimates, slices, classes, telling examples and the best step."""

import collections
import contextlib
import dataclasses
import heapq
import json
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from t5x_metrics._src.reports.curves import is_main
from t5x_metrics._src.reports.evaluations import Evaluation, NotMeasurable, RowTexts, System
from t5x_metrics._src.reports.pairing import Paired, with_unseen
from t5x_metrics._src.runs.named_steps import best_checkpoint
from t5x_metrics._src.runs.reading import ByStep, StoredRun
from t5x_metrics._src.scoring import intervals, paired, table
from t5x_metrics._src.scoring.estimates import (
    Coverage,
    Estimate,
    Interval,
    from_tags_with_errors,
)
from t5x_metrics._src.scoring.grouping import Subset
from t5x_metrics._src.scoring.resampling import SEED, Mean
from t5x_metrics._src.scoring.spelling import squeeze
from t5x_metrics._src.scoring.text_metric import TextMetric
from t5x_metrics._src.scoring.words import word_f1
from t5x_metrics._src.writers.format import is_part, name_in_table

_LABEL_METRICS = ("accuracy", "accuracy_norm", "f1", "matthews")
_MOST_CLASSES = 500
_MOST_CONFUSIONS = 10
_MOST_OF_A_CLASS = 2
_MOST_SHOWN = 10
_NO_INTERVAL = (
    "The examples are too few, or the metric is the same on all resamples, undefined on some, or "
    "was not resampled."
)


class Bar(NamedTuple):
    """Where to draw an estimate, in percent of the range that the intervals beside it span."""

    low: float
    value: float
    high: float


@dataclasses.dataclass
class TableRow:
    """Of a metric or of a slice. Systems go by their index in the report."""

    lower_is_better: bool = False
    examples: int = 0
    estimates: dict[int, Estimate] = dataclasses.field(default_factory=dict)
    seeds: dict[int, list[float]] = dataclasses.field(default_factory=dict)
    bars: dict[int, Bar] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class TaskSection:
    """`slices` is by column and metric, and then by value. A size is 0 where it is not known."""

    metrics: dict[str, TableRow] = dataclasses.field(default_factory=dict)
    parts: dict[str, TableRow] = dataclasses.field(default_factory=dict)
    slices: dict[tuple[str, str], dict[str, TableRow]] = dataclasses.field(default_factory=dict)
    sizes: dict[int, Coverage | int] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    classes: dict[int, "Classes"] = dataclasses.field(default_factory=dict)
    worst: dict[int, list[RowTexts]] = dataclasses.field(default_factory=dict)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class _Found(NamedTuple):
    subset: Subset
    estimate: Estimate
    excuse: str = _NO_INTERVAL


def results_by_task(systems: Sequence[System]) -> Mapping[str, TaskSection]:
    tasks: dict[str, TaskSection] = collections.defaultdict(TaskSection)
    for index, system in enumerate(systems):
        for name in system.tasks:
            shown = [x for each in systems if name in each.tasks for x in each.evaluations(name)]
            _add_answers(tasks[name], index, system, name, shown)
        for run in system.runs:
            for name in run.at_step(run.inferences).keys() - set(system.tasks):
                tasks[name].note(f"{run.name} is left out, as its other seeds lack this task.")
        _add_losses(tasks, index, system)
    for task in tasks.values():
        for row in (*task.metrics.values(), *task.parts.values()):
            _place_bars([row])
        for by_value in task.slices.values():
            _place_bars(by_value.values())
    return dict(tasks)


def _add_answers(
    task: TaskSection, index: int, system: System, name: str, shown: Sequence[Evaluation]
) -> None:
    seeds = system.evaluations(name)
    first = seeds[0]
    task.sizes[index] = first.coverage or first.size
    try:
        pairs = Paired(seeds) if len(seeds) > 1 else None
    except ValueError as reason:
        task.note(f"The seeds are not averaged. {reason}")
        return
    subsets = with_unseen((pairs or first).subsets, first, shown)
    for tag in first.tags:
        if system.mean(name, tag) is None:
            continue
        title = name_in_table(tag, of_answers=True)
        found = (
            _of_seeds(system, pairs, tag, subsets) if pairs else _of_one_run(first, tag, subsets)
        )
        for subset, estimate, excuse in found:
            if subset.slice is None:
                row = task.metrics.setdefault(title, TableRow(first.is_lower_better(tag)))
                row.seeds[index] = [seed.logged[tag].value for seed in seeds]
                if estimate.interval is not None and not estimate.interval.is_defined:
                    task.note(f"{title}: No interval. {excuse}")
            else:
                by_value = task.slices.setdefault((subset.slice.column, title), {})
                row = by_value.setdefault(subset.slice.value, TableRow(examples=len(subset.rows)))
            row.estimates[index] = estimate

    if not first.size:
        return
    clusters = first.clusters
    if not clusters.are_single:
        column = first.grouping.cluster_by
        task.note(
            f"Examples with the same {column} are resampled together: {clusters.count} clusters."
        )
    if classes := _by_class(seeds):
        task.classes[index] = classes
    if {"prediction", "score"} & next(first.rows()).keys():
        task.worst[index] = _worst(first)


def _of_one_run(evaluation: Evaluation, tag: str, subsets: Sequence[Subset]) -> Iterator[_Found]:
    """The intervals that were logged, or else ones from the rows."""
    for subset in subsets:
        logged = evaluation.logged.get(subset.tag(tag))
        if not evaluation.has_logged(subset):
            with contextlib.suppress(NotMeasurable):
                yield _Found(subset, intervals.estimate(*evaluation.measured(tag), subset))
            continue
        if logged is None:
            continue
        if table.is_invalid_count(tag) or (logged.interval and logged.interval.is_defined):
            yield _Found(subset, logged)
            continue
        try:
            yield _Found(subset, intervals.estimate(*evaluation.measured(tag), subset))
        except NotMeasurable as reason:
            excuse = str(reason) if logged.interval is None else _NO_INTERVAL
            yield _Found(subset, Estimate(logged.value, Interval()), excuse)


def _of_seeds(
    system: System, pairs: Paired, tag: str, subsets: Sequence[Subset]
) -> Iterator[_Found]:
    try:
        metric, statistics = pairs.measured(tag)
    except NotMeasurable as reason:
        interval = None if table.is_invalid_count(tag) else Interval()
        for subset in subsets:
            mean = system.mean(pairs.evaluations[0].task, subset.tag(tag))
            if mean is not None and all(each.has_logged(subset) for each in pairs.evaluations):
                yield _Found(subset, Estimate(mean, interval), str(reason))
        return
    for subset in subsets:
        runs = [run[subset.rows] for run in statistics]
        yield _Found(subset, paired.over_seeds(metric, runs, subset.clusters))


def _add_losses(tasks: dict[str, TaskSection], index: int, system: System) -> None:
    by_seed = [run.at_step(run.losses) for run in system.runs]
    for name, values in by_seed[0].items():
        tasks[name].sizes.setdefault(index, Coverage.from_tags(values) or 0)
        for tag, estimate in from_tags_with_errors(values).items():
            seeds = [own[name][tag] for own in by_seed if tag in own.get(name, {})]
            is_first = is_main(tag, estimate.interval is not None)
            if not (is_first or is_part(tag)) or len(seeds) < len(by_seed):
                continue
            title = name_in_table(tag, of_answers=False, beside=values)
            if is_first:
                row = tasks[name].metrics.setdefault(f"{title} (loss evaluation)", TableRow())
            else:
                row = tasks[name].parts.setdefault(title, TableRow())
            row.seeds[index] = seeds
            row.estimates[index] = (
                estimate if len(seeds) == 1 else Estimate(sum(seeds) / len(seeds))
            )


def _place_bars(rows: Iterable[TableRow]) -> None:
    """On one scale, if there are intervals to set side by side."""
    drawn = []
    for row in rows:
        for index, estimate in row.estimates.items():
            points = [estimate.low, estimate.value, estimate.high]
            if all(map(math.isfinite, points)):
                drawn.append((row, index, points))
    ends = [point for _, _, points in drawn for point in points]
    if len(drawn) < 2 or min(ends) == max(ends):
        return
    least, span = min(ends), max(ends) - min(ends)
    for row, index, points in drawn:
        row.bars[index] = Bar(*(round(100 * (point - least) / span, 1) for point in points))


class Confusion(NamedTuple):
    target: str
    prediction: str | None  # None for all that are no example's target.
    number: int


class ClassResults(NamedTuple):
    """In percent. A class that is never predicted has no precision."""

    label: str
    examples: int
    precision: float | None
    recall: float
    f1: float
    confusions: list[Confusion]


class Classes(NamedTuple):
    """The classes with the lowest F1 come first, and the commonest confusions."""

    results: list[ClassResults]
    confusions: list[Confusion]


def _by_class(seeds: Sequence[Evaluation]) -> Classes | None:
    """Of all seeds together. `None` unless few targets recur, and are read as labels."""
    first = seeds[0]
    has_labels = any(tag.partition("/")[0] in _LABEL_METRICS for tag in first.tags)
    if not has_labels or not 2 <= len(np.unique(first.targets)) <= min(
        _MOST_CLASSES, first.size / 2
    ):
        return None
    labels = {squeeze(RowTexts.of(row).target) for row in first.rows()}
    pairs: collections.Counter[tuple[str, str | None]] = collections.Counter()
    for evaluation in seeds:
        for example in map(RowTexts.of, evaluation.rows()):
            if example.prediction is None or len(example.references) > 1:
                return None
            prediction = squeeze(example.prediction)
            pairs[squeeze(example.target), prediction if prediction in labels else None] += 1

    actual: collections.Counter[str] = collections.Counter()
    predicted: collections.Counter[str | None] = collections.Counter()
    for (target, given), number in pairs.items():
        actual[target] += number
        predicted[given] += number
    confusions = [Confusion(*pair, n) for pair, n in pairs.most_common() if pair[0] != pair[1]]
    results = []
    for label, examples in actual.items():
        right, guesses = pairs[label, label], predicted[label]
        own = [confusion for confusion in confusions if confusion.target == label]
        results.append(
            ClassResults(
                label,
                examples,
                precision=100 * right / guesses if guesses else None,
                recall=100 * right / examples,
                f1=200 * right / (examples + guesses),
                confusions=own[:_MOST_OF_A_CLASS],
            )
        )
    results.sort(key=lambda result: (result.f1, result.label))
    return Classes(results, confusions[:_MOST_CONFUSIONS])


def _worst(evaluation: Evaluation) -> list[RowTexts]:
    """The wrong ones: by an accuracy or a scorer, then the fewest shared words, then by score."""
    merits, best = np.zeros(evaluation.size), None
    for tag, (metric, values) in _means(evaluation).items():
        named = table.find(tag, evaluation.declared)
        # Over samples, an accuracy has shares. They and a scorer say more than shared words do.
        if tag in evaluation.declared or (named and named.is_proportion):
            sign = 1 if metric.higher_is_better else -1
            merits, best = sign * values, max(sign * end for end in metric.bounds)
            break

    def distinct_wrong() -> Iterator[tuple[float, RowTexts]]:
        seen = set()
        for merit, row in zip(merits.tolist(), evaluation.rows(), strict=True):
            example = evaluation.shown(row)
            is_right = _is_a_reference(example) if best is None else merit == best
            key = hash((example.input, example.target, example.prediction))
            if not is_right and key not in seen:
                seen.add(key)
                yield merit, example

    worst = heapq.nsmallest(_MOST_SHOWN, distinct_wrong(), key=lambda x: (x[0], _merit(x[1])))
    return [example for _, example in worst]


class Wins(NamedTuple):
    """The examples on which one run does better, and some of them in A and in B."""

    number: int
    shown: list[tuple[RowTexts, RowTexts]]


class Disagreements(NamedTuple):
    judged_by: str
    of_a: Wins
    of_b: Wins


def disagreements(pairs: Paired, b_index: int) -> Disagreements:
    """Of the first evaluation, which is A, and another. The widest gaps are shown."""
    a, b, order = pairs.evaluations[0], pairs.evaluations[b_index], pairs.orders[b_index]
    judged_by, (merits_a, merits_b) = _merits([a, b])
    gains = merits_b[order] - merits_a
    # Ties are drawn by lot, since a file's first rows are often all of one kind.
    lots = np.random.default_rng(SEED).random(len(gains))

    def wins(margins: np.ndarray) -> Wins:
        number = int(np.count_nonzero(margins > 0))
        widest = np.lexsort([lots, -margins])[: min(number, _MOST_SHOWN)]
        in_a, in_b = a.examples(widest.tolist()), b.examples(order[widest].tolist())
        return Wins(number, [(in_a[row], in_b[order[row]]) for row in widest])

    return Disagreements(judged_by, wins(-gains), wins(gains))


def _merits(evaluations: Sequence[Evaluation]) -> tuple[str, list[np.ndarray]]:
    """What judges single examples in all, and its value for each, higher being better."""
    means = [_means(evaluation) for evaluation in evaluations]
    for tag, (metric, _) in means[0].items():
        if all(tag in own for own in means):
            sign = 1 if metric.higher_is_better else -1
            return name_in_table(tag, of_answers=True), [sign * own[tag][1] for own in means]
    predicted = all("prediction" in next(evaluation.rows()) for evaluation in evaluations)
    part = 0 if predicted else 1
    merits = [
        np.fromiter((_merit(RowTexts.of(row))[part] for row in evaluation.rows()), np.float64)
        for evaluation in evaluations
    ]
    return "the words shared with the target" if predicted else "the score", merits


def _means(evaluation: Evaluation) -> dict[str, tuple[TextMetric, np.ndarray]]:
    """The logged metrics that have a value for each example: right or wrong first, scores last."""
    means = {}
    for tag in evaluation.tags:
        if metric := evaluation.named_metric(tag):
            _, statistics = evaluation.measured(tag)
            if isinstance(measure := metric.reducer(statistics), Mean):
                means[tag] = metric, measure.values

    def rank(tag: str) -> tuple[bool, bool]:
        metric, _ = means[tag]
        return not metric.is_proportion, metric.needs == "score"

    return {tag: means[tag] for tag in sorted(means, key=rank)}


def _is_a_reference(example: RowTexts) -> bool:
    references = map(squeeze, example.references)
    return example.prediction is not None and squeeze(example.prediction) in references


def _merit(example: RowTexts) -> tuple[float, float]:
    overlap = 0.0
    if example.prediction is not None:
        overlap = max(word_f1(reference, example.prediction) for reference in example.references)
    score = 0.0 if example.score is None else example.score
    return overlap, -math.inf if math.isnan(score) else score


class BestStep(NamedTuple):
    """`estimates` holds the metric at each step where it was logged."""

    step: int
    ranked_by: str
    is_kept: bool
    estimates: dict[int, Estimate]


def best_step(run: StoredRun, evaluations: Iterable[Evaluation]) -> BestStep | None:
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


def _is_ranked(run: StoredRun) -> bool:
    """A quick look, since reading the checkpoints properly imports JAX."""
    for path in run.folder.glob("checkpoints/*/progress.json"):
        with contextlib.suppress(OSError, ValueError):
            if json.loads(path.read_bytes()).get("scores"):
                return True
    return False


def _kept(run: StoredRun) -> BestStep:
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
    values = {step: each.value for step, each in estimates.items() if math.isfinite(each.value)}
    if len(values) < 2:
        return None
    choose = max if higher_is_better else min
    return BestStep(choose(values, key=values.__getitem__), title, False, estimates)


def _estimates(by_step: ByStep, tag: str) -> dict[int, Estimate]:
    logged = {step: from_tags_with_errors(values) for step, values in by_step.items()}
    return {step: estimates[tag] for step, estimates in logged.items() if tag in estimates}
