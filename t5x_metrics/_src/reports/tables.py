"""The text of the table that `compare` prints and the report shows."""

import collections
from collections.abc import Mapping
from typing import Any, NamedTuple

from t5x_metrics._src.scoring.estimates import Coverage, Interval
from t5x_metrics._src.writers.format import format_interval, format_number, name_in_table, shorten

COMPARISON_COLUMNS = [
    *("task", "metric", "A", "B", "B - A", "95% interval"),
    *("p", "adjusted p", "detectable", "examples"),
]
_MOST_SUBJECTS = 6  # Of a note.


class ComparisonRow(NamedTuple):
    """A cell is empty where there is no such number."""

    task: str
    metric: str
    a: str
    b: str
    difference: str
    interval: str
    p_value: str
    adjusted_p_value: str
    detectable: str
    examples: str


def comparison_row(result: Mapping[str, Any]) -> ComparisonRow:
    difference, interval, clusters = result["difference"], result["interval"], result["clusters"]
    covered = str(Coverage(**result["coverage"]) if result["coverage"] else result["examples"])
    return ComparisonRow(
        task=result["task"],
        metric=shorten(name_in_table(result["metric"], of_answers=True)),
        a="" if result["a"] is None else format_number(result["a"]),
        b="" if result["b"] is None else format_number(result["b"]),
        difference="" if difference is None else _signed(difference),
        interval="" if interval is None else format_interval(Interval(*interval)),
        p_value=_probability(result["p_value"]),
        adjusted_p_value=_probability(result["adjusted_p_value"]),
        detectable="" if result["detectable"] is None else format_number(result["detectable"]),
        examples=covered + (f" in {clusters} cluster(s)" if clusters else ""),
    )


def comparison_notes(comparison: Mapping[str, Any]) -> list[str]:
    """Each note once, after the metrics that it is about, and then how to read the table."""
    subjects_by_note = collections.defaultdict(list)
    for result in comparison["results"]:
        subject = f"{result['task']} {shorten(result['metric'])}"
        if result["note"]:
            subjects_by_note[result["note"]].append(subject)
        if result["slice"] is None and result["better"] == "lower":
            subjects_by_note["Lower is better."].append(subject)
    notes = [f"{_listed(subjects)}: {note}" for note, subjects in subjects_by_note.items()]
    return comparison["notes"] + notes + _legend(comparison)


def _legend(comparison: Mapping[str, Any]) -> list[str]:
    tests = sum(result["p_value"] is not None for result in comparison["results"])
    if not tests:
        return []
    covers = "the choice of examples, but not of the training seed"
    if "seeds" in comparison["a"] or "seeds" in comparison["b"]:
        covers = "the choice of examples and of seeds"
    return [
        f"Intervals and p cover {covers}.",
        f"Adjusted p allows for making {tests} test(s), by Holm's method.",
        "Detectable is the true difference that gives p below 0.05 about four times in five.",
    ]


def _listed(subjects: list[str]) -> str:
    shown, more = ", ".join(subjects[:_MOST_SUBJECTS]), len(subjects) - _MOST_SUBJECTS
    return f"{shown} and {more} more" if more > 0 else shown


def _probability(p_value: float | None) -> str:
    if p_value is None:
        return ""
    return "<0.0001" if p_value < 0.0001 else f"{p_value:.4f}"


def _signed(number: float) -> str:
    return f"+{format_number(number)}" if number > 0 else format_number(number)
