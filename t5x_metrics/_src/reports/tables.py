"""The text of the table that `compare` prints and the report shows."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

from t5x_metrics._src.scoring import table
from t5x_metrics._src.scoring.estimates import Interval
from t5x_metrics._src.writers.format import format_interval, format_number

COMPARISON_COLUMNS = ["task", "metric", "A", "B", "B - A", "95% interval", "p"]


class ComparisonRow(NamedTuple):
    """A cell is empty where there is no such number."""

    task: str
    metric: str
    a: str
    b: str
    difference: str
    interval: str
    p_value: str


def comparison_rows(comparison: Mapping[str, Any]) -> list[ComparisonRow]:
    return [_row(result) for result in comparison["results"]]


def comparison_notes(comparison: Mapping[str, Any]) -> list[str]:
    """Each note once, after the metrics that it is about."""
    subjects_by_note = collections.defaultdict(list)
    for result in comparison["results"]:
        subject = f"{result['task']} {result['metric']}"
        if result["note"]:
            subjects_by_note[result["note"]].append(subject)
        if is_lower_better(result["metric"]):
            subjects_by_note["Lower is better."].append(subject)
    notes = [f"{', '.join(subjects)}: {note}" for note, subjects in subjects_by_note.items()]
    return comparison["notes"] + notes


def is_lower_better(tag: str) -> bool:
    metric = table.find(tag)
    return metric is not None and not metric.higher_is_better


def _row(result: Mapping[str, Any]) -> ComparisonRow:
    difference, interval, p_value = result["difference"], result["interval"], result["p_value"]
    return ComparisonRow(
        task=result["task"],
        metric=result["metric"],
        a="" if result["a"] is None else format_number(result["a"]),
        b="" if result["b"] is None else format_number(result["b"]),
        difference="" if difference is None else _signed(difference),
        interval="" if interval is None else format_interval(Interval(*interval)),
        p_value="" if p_value is None else f"{p_value:.4f}",
    )


def _signed(number: float) -> str:
    return f"+{format_number(number)}" if number > 0 else format_number(number)
