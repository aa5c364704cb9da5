"""The terminal back end."""

import re
from collections.abc import Mapping
from typing import Any

from t5x_metrics._src.base.console import print_line
from t5x_metrics._src.scoring.estimates import from_tags
from t5x_metrics._src.writers.format import format_values
from t5x_metrics._src.writers.writer import Writer, to_numbers

_EVALUATION = re.compile(r"(?:training|inference)_eval/[^/]+/")
_DETAILS = re.compile(r".*/.*|.*_per_.*_tokens?|z_loss|cross_ent_loss")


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
        sources = {found[0] if (found := _EVALUATION.match(tag)) else "" for tag in scalars}
        source = sources.pop() if len(sources) == 1 else ""
        values = {tag.removeprefix(source): value for tag, value in to_numbers(scalars).items()}
        texts = format_values(values)
        if self._brief:
            rate = texts.get("timing/steps_per_second")
            shown = [tag for tag, e in from_tags(values).items() if is_headline(tag) or e.interval]
            texts = {tag: texts[tag] for tag in sorted(shown, key=lambda tag: tag != "loss")}
            texts |= {"steps/s": rate} if rate is not None and not source else {}
        parts = [f"{tag} {text}" for tag, text in texts.items()]
        if parts:
            print_line("  ".join(filter(None, [f"step {step}", source.rstrip("/"), *parts])))

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        for tag, text in {} if self._brief else texts.items():
            print_line(f"step {step}  {tag}: {text}")


def is_headline(tag: str) -> bool:
    return not _DETAILS.fullmatch(tag)
