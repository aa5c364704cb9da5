"""What the report says of each task: its estimates and its worst examples, by run."""

import collections
import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from t5x_metrics._src.reports.examples import Logged, NotMeasurable, measure_again, worst
from t5x_metrics._src.reports.tables import is_lower_better
from t5x_metrics._src.runs.reading import Example, Run
from t5x_metrics._src.scoring import bootstrap, table
from t5x_metrics._src.scoring.estimates import Estimate, Interval, from_tags
from t5x_metrics._src.writers.format import is_headline


class Bar(NamedTuple):
    """Where to draw an estimate, in percent of the range that all runs' intervals span."""

    low: float
    value: float
    high: float


@dataclasses.dataclass
class MetricResults:
    """One row of the table. Runs go by their index in the report."""

    lower_is_better: bool
    estimates: dict[int, Estimate] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)

    @property
    def bars(self) -> dict[int, Bar]:
        """Empty unless there are intervals to set side by side."""
        points = {}
        for run, (value, interval) in self.estimates.items():
            if interval is not None and all(map(math.isfinite, (value, *interval))):
                points[run] = [interval.low, value, interval.high]
        if len(points) < 2:
            return {}
        least, most = min(map(min, points.values())), max(map(max, points.values()))
        if least == most:
            return {}
        return {
            run: Bar(*(round(100 * (point - least) / (most - least), 1) for point in own))
            for run, own in points.items()
        }


@dataclasses.dataclass
class TaskResults:
    metrics: dict[str, MetricResults] = dataclasses.field(default_factory=dict)
    sizes: dict[int, int] = dataclasses.field(default_factory=dict)  # 0 where there are no rows.
    worst: dict[int, list[Example]] = dataclasses.field(default_factory=dict)

    @property
    def has_few_examples(self) -> bool:
        return any(0 < size < bootstrap.FEW_EXAMPLES for size in self.sizes.values())

    def add(self, run: int, tag: str, estimate: Estimate, note: str | None = None) -> None:
        metric = self.metrics.setdefault(tag, MetricResults(is_lower_better(tag)))
        metric.estimates[run] = estimate
        if note is not None and note not in metric.notes:
            metric.notes.append(note)


def results_by_task(runs: Sequence[Run]) -> Mapping[str, TaskResults]:
    tasks: dict[str, TaskResults] = collections.defaultdict(TaskResults)
    for index, run in enumerate(runs):
        for name, values in run.at_step(run.inferences).items():
            examples = run.examples(name)
            tasks[name].sizes[index] = len(examples)
            for tag, logged in from_tags(values).items():
                estimate, note = _with_interval(tag, logged, examples)
                tasks[name].add(index, tag, estimate, note)
            if any(row.prediction is not None or row.score is not None for row in examples):
                tasks[name].worst[index] = worst(examples)
        for name, values in run.at_step(run.losses).items():
            tasks[name].sizes.setdefault(index, 0)
            for tag, value in values.items():
                if is_headline(tag):
                    tasks[name].add(index, f"{tag} (loss evaluation)", Estimate(value))
    return dict(tasks)


def _with_interval(
    tag: str, logged: Estimate, examples: Sequence[Example]
) -> tuple[Estimate, str | None]:
    """The interval that was logged, or else one from the rows; and a note if there is none."""
    if table.is_invalid_count(tag):  # A count needs no interval, and no excuse.
        return logged, None
    if logged.interval is not None:
        interval = logged.interval
        reason = "The metric is the same on all resamples, undefined on many, or was not resampled."
    else:
        try:
            measure = measure_again(tag, [Logged(logged.value, examples)])
        except NotMeasurable as error:
            interval, reason = Interval(), str(error)
        else:
            interval = bootstrap.interval(measure, len(examples))
            reason = "The metric is the same on all resamples, or undefined on many."
    note = None if interval.is_defined else f"No interval. {reason}"
    return Estimate(logged.value, interval), note
