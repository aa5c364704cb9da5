"""What the report says of each task: its estimates, slices, classes and worst examples."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from t5x_metrics._src.reports.classes import Classes, by_class
from t5x_metrics._src.reports.curves import is_main
from t5x_metrics._src.reports.evaluations import Evaluation, NotMeasurable, System
from t5x_metrics._src.reports.examples import worst
from t5x_metrics._src.reports.pairing import Paired
from t5x_metrics._src.runs.reading import Example
from t5x_metrics._src.scoring import intervals, paired, table
from t5x_metrics._src.scoring.estimates import (
    EXAMPLES,
    Coverage,
    Estimate,
    Interval,
    from_tags_with_errors,
)
from t5x_metrics._src.scoring.grouping import Subset
from t5x_metrics._src.writers.format import name_in_table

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
class TaskResults:
    """`slices` is by column and metric, and then by value. A size is 0 where it is not known."""

    metrics: dict[str, TableRow] = dataclasses.field(default_factory=dict)
    slices: dict[tuple[str, str], dict[str, TableRow]] = dataclasses.field(default_factory=dict)
    sizes: dict[int, Coverage | int] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)
    classes: dict[int, Classes] = dataclasses.field(default_factory=dict)
    worst: dict[int, list[Example]] = dataclasses.field(default_factory=dict)

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)


class _Found(NamedTuple):
    subset: Subset
    estimate: Estimate
    excuse: str = _NO_INTERVAL


def results_by_task(systems: Sequence[System]) -> Mapping[str, TaskResults]:
    tasks: dict[str, TaskResults] = collections.defaultdict(TaskResults)
    for index, system in enumerate(systems):
        for name in system.tasks:
            _add_answers(tasks[name], index, system, name)
        for run in system.runs:
            for name in run.at_step(run.inferences).keys() - set(system.tasks):
                tasks[name].note(f"{run.name} is left out, as its other seeds lack this task.")
        _add_losses(tasks, index, system)
    for task in tasks.values():
        for row in task.metrics.values():
            _place_bars([row])
        for by_value in task.slices.values():
            _place_bars(by_value.values())
    return dict(tasks)


def _add_answers(task: TaskResults, index: int, system: System, name: str) -> None:
    seeds = system.evaluations(name)
    first = seeds[0]
    task.sizes[index] = first.coverage or first.size
    try:
        pairs = Paired(seeds) if len(seeds) > 1 else None
    except ValueError as reason:
        task.note(f"The seeds are not averaged. {reason}")
        return
    for tag in first.tags:
        if system.mean(name, tag) is None:
            continue
        title = name_in_table(tag, of_answers=True)
        found = _of_one_run(first, tag) if pairs is None else _of_seeds(system, name, pairs, tag)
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
    if classes := by_class(seeds):
        task.classes[index] = classes
    if {"prediction", "score"} & next(first.rows()).keys():
        task.worst[index] = worst(first)


def _of_one_run(evaluation: Evaluation, tag: str) -> Iterator[_Found]:
    """The intervals that were logged, or else ones from the rows."""
    for subset in evaluation.subsets:
        logged = evaluation.logged.get(subset.tag(tag))
        count = evaluation.logged.get(subset.tag(EXAMPLES))
        if subset.slice and (count is None or count.value != len(subset.rows)):
            # Release 0.2 logged a slice for each spelling of a value.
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


def _of_seeds(system: System, task: str, pairs: Paired, tag: str) -> Iterator[_Found]:
    try:
        metric, statistics = pairs.measured(tag)
    except NotMeasurable as reason:
        interval = None if table.is_invalid_count(tag) else Interval()
        for subset in pairs.subsets:
            if (mean := system.mean(task, subset.tag(tag))) is not None:
                yield _Found(subset, Estimate(mean, interval), str(reason))
        return
    for subset in pairs.subsets:
        runs = [run[subset.rows] for run in statistics]
        yield _Found(subset, paired.over_seeds(metric, runs, subset.clusters))


def _add_losses(tasks: dict[str, TaskResults], index: int, system: System) -> None:
    by_seed = [run.at_step(run.losses) for run in system.runs]
    for name, values in by_seed[0].items():
        tasks[name].sizes.setdefault(index, Coverage.from_tags(values) or 0)
        for tag, estimate in from_tags_with_errors(values).items():
            seeds = [own[name][tag] for own in by_seed if tag in own.get(name, {})]
            if not is_main(tag, estimate.interval is not None) or len(seeds) < len(by_seed):
                continue
            title = name_in_table(tag, of_answers=False, beside=values)
            row = tasks[name].metrics.setdefault(f"{title} (loss evaluation)", TableRow())
            row.seeds[index] = seeds
            row.estimates[index] = (
                estimate if len(seeds) == 1 else Estimate(sum(seeds) / len(seeds))
            )


def _place_bars(rows: Iterable[TableRow]) -> None:
    """On one scale, if there are intervals to set side by side."""
    drawn = []
    for row in rows:
        for index, (value, interval) in row.estimates.items():
            if interval is not None and all(map(math.isfinite, (value, *interval))):
                drawn.append((row, index, [interval.low, value, interval.high]))
    ends = [point for _, _, points in drawn for point in points]
    if len(drawn) < 2 or min(ends) == max(ends):
        return
    least, span = min(ends), max(ends) - min(ends)
    for row, index, points in drawn:
        row.bars[index] = Bar(*(round(100 * (point - least) / span, 1) for point in points))
