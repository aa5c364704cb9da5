"""Metrics of labels, by scikit-learn's definitions. A prediction that is no label is wrong."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from t5x_metrics._src.scoring.bootstrap import Measure, mean_of


def squeeze(text: str) -> str:
    """Takes any run of white space as one space, since tokenisers do not keep it."""
    return " ".join(text.split())


def invalid_labels(labels: Iterable[str], predictions: Sequence[str]) -> list[str]:
    valid = set(map(squeeze, labels))
    return [prediction for prediction in predictions if squeeze(prediction) not in valid]


def accuracy(targets: Sequence[str], predictions: Sequence[str]) -> Measure:
    pairs = zip(targets, predictions, strict=True)
    return mean_of([100 * (squeeze(t) == squeeze(p)) for t, p in pairs])


def macro_f1(targets: Sequence[str], predictions: Sequence[str]) -> Measure:
    """The mean over the labels that occur as targets."""
    tally = _tally(targets, predictions)

    def measure(counts: np.ndarray) -> float:
        right, actual, predicted = tally(counts)
        occurs = actual > 0
        return 100 * float(np.mean(2 * right[occurs] / (actual + predicted)[occurs]))

    return measure


def label_f1(label: str, targets: Sequence[str], predictions: Sequence[str]) -> Measure:
    """With `label` as the positive one, against all others."""
    actual, predicted = (
        np.array([squeeze(text) == squeeze(label) for text in texts], np.float64)
        for texts in (targets, predictions)
    )
    right, either = actual * predicted, actual + predicted

    def measure(counts: np.ndarray) -> float:
        total = counts @ either
        return float(200 * (counts @ right) / total) if total else math.nan

    return measure


def matthews(targets: Sequence[str], predictions: Sequence[str]) -> Measure:
    """For any number of labels; 0 where all targets or all predictions are the same."""
    tally = _tally(targets, predictions)

    def measure(counts: np.ndarray) -> float:
        right, actual, predicted = tally(counts)
        size = counts.sum()
        spread = (size**2 - actual @ actual) * (size**2 - predicted @ predicted)
        covariance = size * right.sum() - actual @ predicted
        return float(100 * covariance / math.sqrt(spread)) if spread else 0.0

    return measure


def _tally(
    targets: Sequence[str], predictions: Sequence[str]
) -> Callable[[np.ndarray], list[np.ndarray]]:
    """From counts to how often each distinct text is right, is the target, and is predicted."""
    ids: dict[str, int] = {}
    actual, predicted = (
        np.array([ids.setdefault(squeeze(text), len(ids)) for text in texts])
        for texts in (targets, predictions)
    )
    hits = actual == predicted
    return lambda counts: [
        np.bincount(actual, counts * hits, len(ids)),
        np.bincount(actual, counts, len(ids)),
        np.bincount(predicted, counts, len(ids)),
    ]
