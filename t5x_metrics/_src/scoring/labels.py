"""Metrics of labels, by scikit-learn's definitions. A prediction that is no label is wrong."""

import math
from collections.abc import Callable, Collection

import numpy as np

from t5x_metrics._src.scoring.grouping import fingerprint
from t5x_metrics._src.scoring.resampling import Measure, dot
from t5x_metrics._src.scoring.spelling import squeeze
from t5x_metrics._src.scoring.text_metric import (
    Invalid,
    Misfits,
    Reducer,
    Row,
    TargetCheck,
    TextMetric,
    best_of_references,
    mean,
    of_one_reference,
    references,
)


def _fingerprint(text: str) -> int:
    """Stands for a text, so that none is kept. Its 53 bits are what a float64 holds exactly."""
    return fingerprint(squeeze(text)) >> (64 - 53)


def _fingerprints(target: str, prediction: str) -> list[float]:
    return [_fingerprint(target), _fingerprint(prediction)]


def _is_no_label(fingerprints: np.ndarray, labels: Collection[str]) -> np.ndarray:
    targets, predictions = fingerprints.T
    valid = np.concatenate([targets, [_fingerprint(label) for label in labels]])
    return ~np.isin(predictions, valid)


def _nearest_fingerprints(row: Row) -> list[float]:
    """Of several references, the one that was predicted stands for the target."""
    targets, prediction = references(row), row["prediction"]
    right = [target for target in targets if _is_right(target, prediction)]
    return _fingerprints((right or targets)[0], prediction)


def _is_right(target: str, prediction: str) -> bool:
    return squeeze(target) == squeeze(prediction)


def _macro_f1(fingerprints: np.ndarray) -> Measure:
    """The mean over the labels that occur as targets."""
    tally = _tally(fingerprints)

    def measure(counts: np.ndarray) -> float:
        right, actual, predicted = tally(counts)
        occurs = actual > 0
        return 100 * float(np.mean(2 * right[occurs] / (actual + predicted)[occurs]))

    return measure


def _matthews(fingerprints: np.ndarray) -> Measure:
    """For any number of labels; 0 where all targets or all predictions are the same."""
    tally = _tally(fingerprints)

    def measure(counts: np.ndarray) -> float:
        right, actual, predicted = tally(counts)
        size = counts.sum()
        spread = (size**2 - dot(actual, actual)) * (size**2 - dot(predicted, predicted))
        covariance = size * right.sum() - dot(actual, predicted)
        return float(100 * covariance / math.sqrt(spread)) if spread else 0.0

    return measure


def _tally(fingerprints: np.ndarray) -> Callable[[np.ndarray], list[np.ndarray]]:
    """From counts to how often each distinct text is right, is the target, and is predicted."""
    ids: dict[float, int] = {}

    def number(column: np.ndarray) -> np.ndarray:
        return np.array([ids.setdefault(key, len(ids)) for key in column.tolist()])

    actual, predicted = number(fingerprints[:, 0]), number(fingerprints[:, 1])
    hits, distinct = actual == predicted, len(ids)
    return lambda counts: [
        np.bincount(actual, counts * hits, distinct),
        np.bincount(actual, counts, distinct),
        np.bincount(predicted, counts, distinct),
    ]


def _binary_f1(statistics: np.ndarray) -> Measure:
    actual, predicted = statistics.T
    right, either = actual * predicted, actual + predicted

    def measure(counts: np.ndarray) -> float:
        total = dot(counts, either)
        return 200 * dot(counts, right) / total if total else math.nan

    return measure


INVALID_LABELS = Invalid(
    tag="invalid_labels",
    warning="%d prediction(s) are no label%s. Each counts as wrong.",
    row_statistics=_nearest_fingerprints,
    find=_is_no_label,
)


def _of_labels(reducer: Reducer, least: float = 0) -> TextMetric:
    return TextMetric(
        needs="prediction",
        row_statistics=of_one_reference(_fingerprints),
        reducer=reducer,
        higher_is_better=True,
        invalid=INVALID_LABELS,
        takes_references=False,
        bounds=(least, 100),
    )


ACCURACY = TextMetric(
    "prediction", best_of_references(_is_right), mean, higher_is_better=True, is_proportion=True
)
MACRO_F1 = _of_labels(_macro_f1)
MATTHEWS = _of_labels(_matthews, least=-100)


def f1_of(label: str) -> TextMetric:
    """F1 with `label` as the positive one, against all others."""

    def is_label(text: str) -> bool:
        return squeeze(text) == squeeze(label)

    def require_label(misfits: Misfits) -> None:
        if misfits.number == misfits.total:
            others = sorted({squeeze(target)[:40] for target in misfits.examples})
            raise ValueError(
                f"METRICS names {'f1/' + label!r}, and no evaluation target is that label. Name "
                f"one as it reads after LABELS, such as: {', '.join(map(repr, others))}."
            )

    return TextMetric(
        needs="prediction",
        row_statistics=of_one_reference(lambda *texts: [is_label(text) for text in texts]),
        reducer=_binary_f1,
        higher_is_better=True,
        target_checks=[TargetCheck(is_label, require_label)],
        invalid=INVALID_LABELS,
        takes_references=False,
    )
