"""Precision and recall by class, and what each class is mistaken for."""

import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from t5x_metrics._src.reports.evaluations import Evaluation
from t5x_metrics._src.runs.reading import Example
from t5x_metrics._src.scoring.labels import squeeze

_LABEL_METRICS = ("accuracy", "accuracy_norm", "f1", "matthews")
_MOST_CLASSES = 500
_MOST_CONFUSIONS = 10
_MOST_OF_A_CLASS = 2


class Confusion(NamedTuple):
    target: str
    prediction: str | None  # None for all that are no example's target.
    number: int


class ClassResults(NamedTuple):
    """In percent. A class that is never predicted has no precision."""

    label: str
    examples: int
    precision: float | None
    recall: float
    f1: float
    confusions: list[Confusion]


class Classes(NamedTuple):
    """The classes with the lowest F1 come first, and the commonest confusions."""

    results: list[ClassResults]
    confusions: list[Confusion]


def by_class(seeds: Sequence[Evaluation]) -> Classes | None:
    """Of all seeds together. `None` unless few targets recur, and are read as labels."""
    first = seeds[0]
    has_labels = any(tag.partition("/")[0] in _LABEL_METRICS for tag in first.tags)
    if not has_labels or not 2 <= len(np.unique(first.targets)) <= min(
        _MOST_CLASSES, first.size / 2
    ):
        return None
    labels = {squeeze(Example.of(row).target) for row in first.rows()}
    pairs: collections.Counter[tuple[str, str | None]] = collections.Counter()
    for evaluation in seeds:
        for example in map(Example.of, evaluation.rows()):
            if example.prediction is None or len(example.references) > 1:
                return None
            prediction = squeeze(example.prediction)
            pairs[squeeze(example.target), prediction if prediction in labels else None] += 1

    actual: collections.Counter[str] = collections.Counter()
    predicted: collections.Counter[str | None] = collections.Counter()
    for (target, given), number in pairs.items():
        actual[target] += number
        predicted[given] += number
    confusions = [Confusion(*pair, n) for pair, n in pairs.most_common() if pair[0] != pair[1]]
    results = []
    for label, examples in actual.items():
        right, guesses = pairs[label, label], predicted[label]
        own = [confusion for confusion in confusions if confusion.target == label]
        results.append(
            ClassResults(
                label,
                examples,
                precision=100 * right / guesses if guesses else None,
                recall=100 * right / examples,
                f1=200 * right / (examples + guesses),
                confusions=own[:_MOST_OF_A_CLASS],
            )
        )
    results.sort(key=lambda result: (result.f1, result.label))
    return Classes(results, confusions[:_MOST_CONFUSIONS])
