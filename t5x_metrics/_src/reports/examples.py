"""An evaluation's example rows: reading them, pairing them, and measuring them again."""

import collections
import json
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from t5x_metrics._src.base.json_lines import is_number, read_rows
from t5x_metrics._src.runs.layout import examples_file
from t5x_metrics._src.runs.reading import Run
from t5x_metrics._src.scoring import table
from t5x_metrics._src.scoring.bootstrap import Measure


class Example(NamedTuple):
    input: str
    target: str
    prediction: str | None
    score: float | None


class NotMeasurable(Exception):
    """Says why a logged value cannot be resampled."""


def read_examples(run: Run, task: str) -> list[Example]:
    return [
        Example(
            _input(row.get("input", {})),
            _text(row.get("target")),
            _text(row["prediction"]) if "prediction" in row else None,
            float(row["score"]) if is_number(row.get("score")) else None,
        )
        for row in read_rows(examples_file(run.folder, task, run.step or 0))
    ]


def paired(first: Sequence[Example], second: Sequence[Example]) -> list[Example]:
    """Returns `second` in the order of `first`, or raises a `ValueError` with what differs."""
    if len(first) != len(second):
        raise ValueError(f"the first has {len(first)} and the second {len(second)}")
    waiting = collections.defaultdict(list)
    for example in reversed(second):
        waiting[example.input, example.target].append(example)
    ordered = []
    for number, example in enumerate(first, 1):
        if not waiting[example.input, example.target]:
            raise ValueError(
                f"the second lacks example {number} of the first, with the input "
                f"{example.input[:60]!r} and the target {example.target[:60]!r}"
            )
        ordered.append(waiting[example.input, example.target].pop())
    return ordered


def measure_again(tag: str, runs: Sequence[tuple[float, Sequence[Example]]]) -> Measure:
    """Measures the examples of all `runs` in a row, if that gives each run's logged value.

    A name alone proves nothing: a seqio task may have its own `bleu` or `f1`.
    """
    if table.is_invalid_count(tag):
        raise NotMeasurable("")  # A count needs no interval, and no excuse.
    if not (metric := table.find(tag)):
        raise NotMeasurable("It comes from the task's own function, which a folder does not hold.")
    if not all(math.isfinite(logged) for logged, _ in runs):
        raise NotMeasurable("The value is not finite.")
    examples = [example for _, own in runs for example in own]
    outputs = [getattr(example, metric.needs) for example in examples]
    if not outputs or None in outputs:
        raise NotMeasurable(f"There are no example rows with a {metric.needs}.")
    differs = "The example rows do not give the logged value, so the task defines it its own way."
    try:
        measure = metric.measure([example.target for example in examples], outputs)
    except ValueError:
        raise NotMeasurable(differs) from None
    owners = np.repeat(np.arange(len(runs)), [len(own) for _, own in runs])
    for index, (logged, _) in enumerate(runs):
        value = measure((owners == index).astype(np.float64))
        if not math.isclose(value, logged, rel_tol=1e-6, abs_tol=1e-9):
            raise NotMeasurable(differs)
    return measure


def _input(features: dict[str, Any]) -> str:
    """The text if the task kept it, since token ids differ between vocabularies."""
    if "inputs_pretokenized" in features:
        return _text(features["inputs_pretokenized"])
    return _text({k: v for k, v in features.items() if not k.startswith("targets")})


def _text(value: Any) -> str:
    """A postprocessor may have made a number, a list or a dict of it."""
    return (
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, sort_keys=True)
    )
