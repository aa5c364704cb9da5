"""The terminal back end."""

import math
import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

from t5x_metrics._src.base.console import print_line
from t5x_metrics._src.scoring.estimates import TOKEN_LOSS, Estimate, from_tags, split_slices
from t5x_metrics._src.writers.format import (
    format_estimate,
    format_number,
    is_headline,
    is_result,
    name_in_table,
)
from t5x_metrics._src.writers.writer import Writer, to_numbers

_EVALUATION = re.compile(r"(?:training|inference)_eval/[^/]+/")
_STEP_RATE = "timing/steps_per_second"
_EPOCHS = "total/epochs"


class TerminalWriter(Writer):
    """Prints one line for each write of scalars, and each text.

    A `<tag>/stderr` follows its value, after `+-`.

    Args:
      brief: leave out the variants of the loss and tags with a `/`, but for the step rate, the
        epoch, the gradient noise scale, those with an interval, and the loss per token if it has
        a standard error. An evaluation by loss also shows the parts of a metric, such as `seg/iou`.
        It leaves out slices, and names token accuracy and answer accuracy apart.

    >>> TerminalWriter().write_scalars(100, {"loss": 1.23456, "f1": 0.5, "f1/stderr": 0.0123})
    step 100  loss 1.235  f1 0.5 +- 0.012
    """

    def __init__(self, *, brief: bool = False) -> None:
        self._brief = brief

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        source = _common_source(scalars)
        values = {tag.removeprefix(source): value for tag, value in to_numbers(scalars).items()}
        errors = {tag: values[f"{tag}/stderr"] for tag in values if f"{tag}/stderr" in values}
        for tag in errors:
            del values[f"{tag}/stderr"]
        estimates = from_tags(values)
        for tag in errors.keys() & estimates.keys():  # Its interval is for the table of results.
            estimates[tag] = Estimate(estimates[tag].value)
        if self._brief:
            estimates = _in_brief(estimates, errors, source)
        if not estimates:
            return
        parts = [f"step {step}"]
        if source:
            parts.append(source.rstrip("/"))
        for tag, estimate in estimates.items():
            name = tag
            if self._brief:
                name = name_in_table(tag, of_answers=source.startswith("inference"), beside=values)
            parts.append(f"{name} {format_estimate(estimate)}{_format_error(errors.get(tag))}")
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


def _format_error(error: float | None) -> str:
    if error is None or math.isnan(error):
        return ""
    return f" +- {format_number(float(f'{error:.2g}'))}"  # Its third digit would be noise.


def _in_brief(
    estimates: Mapping[str, Estimate], with_error: Container[str], source: str
) -> dict[str, Estimate]:
    shown = {}
    if "loss" in estimates:  # It comes first.
        shown["loss"] = estimates["loss"]
    if TOKEN_LOSS in with_error:
        shown[TOKEN_LOSS] = estimates[TOKEN_LOSS]
    is_shown = is_result if source.startswith("training_eval") else is_headline
    whole, _ = split_slices(estimates)
    for tag, estimate in whole.items():
        if is_shown(tag) or estimate.interval is not None:
            shown[tag] = estimate
    if not source and _STEP_RATE in estimates:
        shown["steps/s"] = estimates[_STEP_RATE]
    if _EPOCHS in estimates:
        shown["epoch"] = estimates[_EPOCHS]
    return shown
