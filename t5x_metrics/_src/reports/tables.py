"""The text of the tables that `compare` prints and the report shows."""

import collections
import heapq
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from t5x_metrics._src.reports.examples import Example, NotMeasurable, measure_again
from t5x_metrics._src.scoring import bootstrap
from t5x_metrics._src.scoring.estimates import Interval, from_tags
from t5x_metrics._src.scoring.labels import squeeze
from t5x_metrics._src.scoring.squad import word_f1
from t5x_metrics._src.writers.format import format_interval, format_number

_WORST = 10
COMPARISON_COLUMNS = ["task", "metric", "A", "B", "B - A", "95% interval", "p"]


class Estimate(NamedTuple):
    value: float
    interval: Interval = Interval()
    note: str = ""


def estimates(values: Mapping[str, float], examples: Sequence[Example]) -> dict[str, Estimate]:
    """Each value with the interval that was logged, or else one from the example rows."""
    found = {}
    for tag, (value, interval) in from_tags(values).items():
        if interval is not None:
            note = (
                "The metric is the same on all resamples, undefined on many, or was not resampled."
            )
        else:
            try:
                measure = measure_again(tag, [(value, examples)])
                interval = bootstrap.interval(measure, len(examples))
                note = "The metric is the same on all resamples, or undefined on many."
            except NotMeasurable as reason:
                interval, note = Interval(), str(reason)
        is_missing = math.isnan(interval.low) and note
        found[tag] = Estimate(value, interval, f"No interval. {note}" if is_missing else "")
    return found


def worst(examples: Sequence[Example]) -> list[Example]:
    """The wrong predictions that share the fewest words with their target; ties go by score."""

    def merit(example: Example) -> tuple[float, float]:
        overlap = 0 if example.prediction is None else word_f1(example.target, example.prediction)
        score = example.score or 0
        return overlap, -math.inf if math.isnan(score) else score

    wrong = (
        e for e in examples if e.prediction is None or squeeze(e.prediction) != squeeze(e.target)
    )
    return heapq.nsmallest(_WORST, dict.fromkeys(wrong), merit)


def comparison_rows(comparison: Mapping[str, Any]) -> list[list[str]]:
    return [
        [
            result["task"],
            result["metric"],
            *("" if result[run] is None else format_number(result[run]) for run in "ab"),
            "" if result["difference"] is None else _signed(result["difference"]),
            format_interval(Interval(*result["interval"])) if result["interval"] else "",
            "" if result["p_value"] is None else f"{result['p_value']:.4f}",
        ]
        for result in comparison["results"]
    ]


def comparison_notes(comparison: Mapping[str, Any]) -> list[str]:
    subjects = collections.defaultdict(list)
    for result in comparison["results"]:
        if result["note"]:
            subjects[result["note"]].append(f"{result['task']} {result['metric']}")
    return [*comparison["notes"], *(f"{', '.join(s)}: {note}" for note, s in subjects.items())]


def _signed(number: float) -> str:
    return "+" * (number > 0) + format_number(number)
