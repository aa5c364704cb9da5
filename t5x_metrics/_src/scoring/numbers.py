"""Correlations of numbers that are written as text, by SciPy's definitions."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from t5x_metrics._src.scoring.bootstrap import Measure


def invalid_numbers(texts: Sequence[str]) -> list[str]:
    return [text for text in texts if math.isnan(_number(text))]


def require_numbers(targets: Sequence[str]) -> None:
    if invalid := invalid_numbers(targets):
        raise ValueError(
            f"`pearson` and `spearman` need numbers, and {len(invalid)} of {len(targets)} targets "
            f"are none, such as {invalid[0][:60]!r}. Mend TARGET_TEMPLATE or those rows, or "
            "choose other METRICS."
        )


def pearson(targets: Sequence[str], predictions: Sequence[str]) -> Measure:
    x, y = _read(targets, predictions)
    return lambda counts: _correlation(x, y, counts)


def spearman(targets: Sequence[str], predictions: Sequence[str]) -> Measure:
    x, y = map(_ranks, _read(targets, predictions))
    return lambda counts: _correlation(x(counts), y(counts), counts)


def _number(text: str) -> float:
    try:
        number = float(text)
    except ValueError:
        return math.nan
    return number if math.isfinite(number) else math.nan


def _read(targets: Sequence[str], predictions: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    require_numbers(targets)
    x, y = (np.array(list(map(_number, texts))) for texts in (targets, predictions))
    # The guess that knows nothing. Leaving such rows out would reward skipping the hard ones.
    return x, np.where(np.isnan(y), math.fsum(x) / len(x), y)


def _ranks(values: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From counts to each example's rank, where ties share their mean rank."""
    ids = np.unique(values, return_inverse=True)[1]

    def ranks(counts: np.ndarray) -> np.ndarray:
        ties = np.bincount(ids, counts)
        return (ties.cumsum() - ties / 2)[ids]

    return ranks


def _correlation(x: np.ndarray, y: np.ndarray, counts: np.ndarray) -> float:
    drawn = np.flatnonzero(counts)
    weights = counts[drawn] / counts.sum()
    centred = []
    for values in (x[drawn], y[drawn]):
        low, high = values.min(), values.max()
        if low == high:
            return math.nan
        values = (values - low) / (high - low)  # A model may write a number whose square overflows.
        centred.append(values - weights @ values)
    a, b = centred
    return float(100 * (weights @ (a * b)) / math.sqrt((weights @ a**2) * (weights @ b**2)))
