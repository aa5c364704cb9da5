"""An evaluation's example rows: pairing them, measuring them again, and finding the worst."""

import collections
import heapq
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from t5x_metrics._src.runs.reading import Example
from t5x_metrics._src.scoring import table
from t5x_metrics._src.scoring.bootstrap import Measure
from t5x_metrics._src.scoring.labels import squeeze
from t5x_metrics._src.scoring.squad import word_f1

_WORST = 10
_OWN_DEFINITION = (
    "The example rows do not give the logged value, so the task defines it its own way."
)


class Logged(NamedTuple):
    """A value that a run logged, and the examples that it should come from."""

    value: float
    examples: Sequence[Example]


class NotMeasurable(Exception):
    """Says why a logged value cannot be resampled."""


def paired(first: Sequence[Example], second: Sequence[Example]) -> list[Example]:
    """Returns `second` in the order of `first`, or raises a `ValueError` with what differs."""
    if len(first) != len(second):
        raise ValueError(f"the first has {len(first)} and the second {len(second)}")
    unpaired = collections.defaultdict(list)
    for example in reversed(second):  # So that `pop` takes repeated examples in their order.
        unpaired[example.input, example.target].append(example)
    ordered = []
    for number, example in enumerate(first, 1):
        partners = unpaired[example.input, example.target]
        if not partners:
            raise ValueError(
                f"the second lacks example {number} of the first, with the input "
                f"{example.input[:60]!r} and the target {example.target[:60]!r}"
            )
        ordered.append(partners.pop())
    return ordered


def measure_again(tag: str, runs: Sequence[Logged]) -> Measure:
    """Measures the examples of all `runs` in a row, if that gives each run's logged value.

    A name alone proves nothing: a seqio task may have its own `bleu` or `f1`.
    """
    metric = table.find(tag)
    if metric is None:
        raise NotMeasurable("It comes from the task's own function, which a folder does not hold.")
    if not all(math.isfinite(run.value) for run in runs):
        raise NotMeasurable("The value is not finite.")
    examples = [example for run in runs for example in run.examples]
    for field in metric.fields:
        if not examples or any(getattr(example, field, None) is None for example in examples):
            raise NotMeasurable(f"There are no example rows with a {field}.")
    try:
        measure = metric.measure(
            {field: getattr(example, field) for field in metric.fields} for example in examples
        )
    except ValueError:
        raise NotMeasurable(_OWN_DEFINITION) from None

    run_of_example = np.repeat(np.arange(len(runs)), [len(run.examples) for run in runs])
    for index, run in enumerate(runs):
        value = measure((run_of_example == index).astype(np.float64))
        if not math.isclose(value, run.value, rel_tol=1e-6, abs_tol=1e-9):
            raise NotMeasurable(_OWN_DEFINITION)
    return measure


def worst(examples: Sequence[Example]) -> list[Example]:
    """The wrong predictions that share the fewest words with their target; ties go by score.

    Without predictions, those are the lowest scores.
    """
    wrong = [example for example in examples if not _is_right(example)]
    distinct = dict.fromkeys(wrong)
    return heapq.nsmallest(_WORST, distinct, key=_merit)


def _is_right(example: Example) -> bool:
    return example.prediction is not None and squeeze(example.prediction) == squeeze(example.target)


def _merit(example: Example) -> tuple[float, float]:
    overlap = 0.0 if example.prediction is None else word_f1(example.target, example.prediction)
    score = 0.0 if example.score is None else example.score
    return overlap, -math.inf if math.isnan(score) else score
