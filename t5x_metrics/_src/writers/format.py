"""Numbers and estimates as short text."""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import SupportsFloat

from t5x_metrics._src.scoring.estimates import EXAMPLES, TOKEN_LOSS, Estimate, Interval

_DETAILS = re.compile(r".*/.*|.*_per_.*_tokens?|z_loss|cross_ent_loss")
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


def explain_intervals(estimates: Iterable[Estimate]) -> list[str]:
    """The lines to print under a table of these estimates."""
    intervals = [estimate.interval for estimate in estimates if estimate.interval is not None]
    lines = []
    if intervals:
        lines.append("In brackets: the 95% interval over examples.")
    if not all(interval.is_defined for interval in intervals):
        lines.append("Where examples are few or score alike there is none, and no certainty.")
    return lines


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


def slice_table(
    title: str, slices: Mapping[str, Mapping[str, Estimate]]
) -> tuple[list[str], list[list[str]]]:
    """The columns, and a row for each slice."""
    tags = dict.fromkeys([EXAMPLES, *(tag for own in slices.values() for tag in own)])
    rows = [
        [shorten(name), *(format_estimate(own[tag]) if tag in own else "" for tag in tags)]
        for name, own in slices.items()
    ]
    return [title, *(name_in_table(tag, of_answers=True) for tag in tags)], rows


def is_headline(tag: str) -> bool:
    """Whether a short summary shows it. Variants of the loss and most tags with a `/` are not."""
    return tag == _NOISE_SCALE or not _DETAILS.fullmatch(tag)
