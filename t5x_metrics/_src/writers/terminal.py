"""The terminal back end."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from t5x_metrics._src.base.console import print_line
from t5x_metrics._src.scoring.estimates import Estimate, from_tags
from t5x_metrics._src.writers.format import format_estimate, is_headline
from t5x_metrics._src.writers.writer import Writer, to_numbers

_EVALUATION = re.compile(r"(?:training|inference)_eval/[^/]+/")
_STEP_RATE = "timing/steps_per_second"


class TerminalWriter(Writer):
    """Prints one line for each write of scalars, and each text.

    Args:
      brief: leave out the variants of the loss, and tags with a `/` but for the step rate and
        those with an interval.

    >>> TerminalWriter().write_scalars(100, {"loss": 1.23456, "accuracy": 0.5})
    step 100  loss 1.235  accuracy 0.5
    """

    def __init__(self, *, brief: bool = False) -> None:
        self._brief = brief

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        source = _common_source(scalars)
        values = {tag.removeprefix(source): value for tag, value in to_numbers(scalars).items()}
        estimates = from_tags(values)
        if self._brief:
            estimates = _in_brief(estimates, with_rate=not source)
        if not estimates:
            return
        parts = [f"step {step}"]
        if source:
            parts.append(source.rstrip("/"))
        parts += [f"{tag} {format_estimate(estimate)}" for tag, estimate in estimates.items()]
        print_line("  ".join(parts))

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        if self._brief:
            return
        for tag, text in texts.items():
            print_line(f"step {step}  {tag}: {text}")


def _common_source(tags: Iterable[str]) -> str:
    """The prefix, such as `inference_eval/dev/`, if all tags come from one evaluation."""
    matches = [_EVALUATION.match(tag) for tag in tags]
    sources = {match.group() if match else "" for match in matches}
    return sources.pop() if len(sources) == 1 else ""


def _in_brief(estimates: Mapping[str, Estimate], *, with_rate: bool) -> dict[str, Estimate]:
    shown = {}
    if "loss" in estimates:  # It comes first.
        shown["loss"] = estimates["loss"]
    for tag, estimate in estimates.items():
        if is_headline(tag) or estimate.interval is not None:
            shown[tag] = estimate
    if with_rate and _STEP_RATE in estimates:
        shown["steps/s"] = estimates[_STEP_RATE]
    return shown
