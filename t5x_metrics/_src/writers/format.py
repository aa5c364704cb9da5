"""Numbers and estimates as short text, and the table of results that every job prints."""

import collections
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, SupportsFloat

from t5x_metrics._src.base.console import Grid, Printout
from t5x_metrics._src.scoring.estimates import (
    EXAMPLES,
    TOKEN_LOSS,
    Coverage,
    Estimate,
    Interval,
    from_tags,
    from_tags_with_errors,
    split_slices,
)

PLOTS = "plots.jsonl"  # Beside a log, if any of its numbers had a plot.
_DETAILS = re.compile(r".*/.*|.*_per_.*_tokens?|z_loss|cross_ent_loss")
_NO_RESULT = re.compile(
    r"(timing|total|examples|per_task|non_finite|non_padding_fraction|effective_batch_size)/.*"
    r"|.*(_bound|/stderr)"
)
_NOISE_SCALE = "gradient_noise/scale"  # It is logged only if it was asked for.


def format_number(value: SupportsFloat) -> str:
    number = float(value)
    return f"{number:.0f}" if 1e4 <= abs(number) < 1e10 else f"{number:.4g}"


def format_interval(interval: Interval) -> str:
    if not interval.is_defined:
        return "[no interval]"
    return f"[{format_number(interval.low)}, {format_number(interval.high)}]"


def format_estimate(estimate: Estimate) -> str:
    if estimate.interval is None:
        return format_number(estimate.value)
    return f"{format_number(estimate.value)} {format_interval(estimate.interval)}"


def name_in_table(tag: str, *, of_answers: bool, beside: Collection[str] = ()) -> str:
    """Tells the two `accuracy` tags apart. Without a loss per token beside it, it keeps its name.

    >>> name_in_table("accuracy/lang=de", of_answers=True)
    'answer accuracy/lang=de'
    """
    if tag == TOKEN_LOSS:
        return "loss/token"
    if tag.partition("/")[0] != "accuracy":
        return tag
    if of_answers:
        return f"answer {tag}"
    return "token accuracy" if tag == "accuracy" and TOKEN_LOSS in beside else tag


def shorten(text: str, length: int = 80) -> str:
    """Keeps both ends, since a prompt's question and a solution's answer come last."""
    return text if len(text) <= length else f"{text[: length // 2]} […] {text[-length // 2 :]}"


def is_headline(tag: str) -> bool:
    """Whether a short summary shows it. Variants of the loss and most tags with a `/` are not."""
    return tag == _NOISE_SCALE or not _DETAILS.fullmatch(tag)


def is_part(tag: str) -> bool:
    """Whether it is a part of a metric of the user's, such as `retrieval/ndcg`, and no bound."""
    return "/" in tag and not _NO_RESULT.fullmatch(tag)


def is_result(tag: str) -> bool:
    """Whether an evaluation's summary shows it: a headline, or a part that is not by class."""
    return is_headline(tag) or (is_part(tag) and tag.count("/") == 1)


class Logged(NamedTuple):
    """The numbers of a collection, such as `inference_eval/dev`, at one step."""

    collection: str
    step: int
    values: Mapping[str, float]


def scalars_of(summary: Mapping[str, Any]) -> dict[str, float]:
    import clu.values  # It imports JAX, which reading a folder does without.

    scalars = {tag: x for tag, x in summary.items() if isinstance(x, clu.values.Scalar)}
    return {tag: float(scalar.value) for tag, scalar in scalars.items()}


def results_printout(latest: Sequence[Logged], earlier: Sequence[Logged] = ()) -> Printout:
    """A table with a column for each step, and then one of each latest collection's slices."""
    cells: dict[tuple[str, str], dict[int, str]] = collections.defaultdict(dict)
    shown = []
    for collection, step, values in [*latest, *earlier]:
        of_answers = collection.startswith("inference_eval")
        is_shown = is_result if collection.startswith("training_eval") else is_headline
        whole, _ = split_slices(from_tags_with_errors(values))
        for tag, estimate in whole.items():
            if of_answers or is_shown(tag):
                name = name_in_table(tag, of_answers=of_answers, beside=values)
                cells[collection, name][step] = format_estimate(estimate)
                shown.append(estimate)
        if coverage := Coverage.from_tags(values):
            cells[collection, "examples evaluated"][step] = str(coverage)
    steps = sorted({step for by_step in cells.values() for step in by_step})
    rows = [[*names, *(own.get(step, "") for step in steps)] for names, own in cells.items()]
    printout: Printout = []
    if rows:
        printout.append(Grid(["results", "metric", *(f"step {step}" for step in steps)], rows))
    for collection, step, values in latest:
        _, slices = split_slices(from_tags(values))
        if slices:
            printout.append(_slice_table(f"{collection}, step {step}", slices))
    return [*printout, *_explain_intervals(shown)]


def _slice_table(title: str, slices: Mapping[str, Mapping[str, Estimate]]) -> Grid:
    tags = dict.fromkeys([EXAMPLES, *(tag for own in slices.values() for tag in own)])
    rows = [
        [shorten(name), *(format_estimate(own[tag]) if tag in own else "" for tag in tags)]
        for name, own in slices.items()
    ]
    return Grid([title, *(name_in_table(tag, of_answers=True) for tag in tags)], rows)


def _explain_intervals(estimates: Iterable[Estimate]) -> list[str]:
    intervals = [estimate.interval for estimate in estimates if estimate.interval is not None]
    lines = []
    if intervals:
        lines.append("In brackets: the 95% interval over examples.")
    if not all(interval.is_defined for interval in intervals):
        lines.append("Where examples are few or score alike there is none, and no certainty.")
    return lines
