"""Measures, and seeded percentile intervals over examples.

A metric comes here as a `Measure`: its value when example `i` is taken `counts[i]` times. So text
is tokenised once, and a resample is one vector of counts.
"""

import math
from collections.abc import Callable, Iterator

import numpy as np
import numpy.typing as npt

from t5x_metrics._src.scoring.estimates import Interval

Measure = Callable[[np.ndarray], float]
RESAMPLES = 1000
SEED = 0
_TAIL = 0.025
_LEAST_TAIL = 2 / RESAMPLES


def dot(a: np.ndarray, b: np.ndarray) -> float:
    """Of two vectors, without BLAS.

    From 10,000 entries on, `a @ b` is split over threads, which then spin between the calls. The
    sum's last digits would depend on their number too.
    """
    return float(np.einsum("i,i", a, b))


class Mean:
    """The measure of an average. Its `values` let statistics take shortcuts."""

    def __init__(self, values: npt.ArrayLike) -> None:
        self.values = np.asarray(values, np.float64)

    def __call__(self, counts: np.ndarray) -> float:
        return float(dot(counts, self.values) / counts.sum())


def totals_of(statistics: np.ndarray) -> Callable[[np.ndarray], list[float]]:
    """From counts to the sum of each column of `[examples, numbers]`, as `dot` would give it."""
    transposed = np.ascontiguousarray(statistics.T)
    return lambda counts: np.einsum("ji,i", transposed, counts).tolist()


def resamples(size: int) -> Iterator[np.ndarray]:
    """The same for every metric and step, so that a resumed run logs what an unbroken one does."""
    rng = np.random.default_rng(SEED)
    for _ in range(RESAMPLES):
        yield np.bincount(rng.integers(size, size=size), minlength=size).astype(np.float64)


def interval_of(values: npt.ArrayLike, freedom: float) -> Interval:
    """From a metric's resampled values, so it stays within whatever bounds the metric has.

    With few degrees of `freedom`, the percentiles lie further out, as Student's t does (Hesterberg
    2015). There is no interval if that is past the last resamples, if it has no width, or if
    undefined values are enough to fill a tail.
    """
    import scipy.special

    array = np.asarray(values, np.float64)
    defined = array[np.isfinite(array)]
    tail = scipy.special.ndtr(scipy.special.stdtrit(freedom, _TAIL) * math.sqrt(1 + 1 / freedom))
    if tail < _LEAST_TAIL or len(defined) < (1 - _TAIL) * len(array):
        return Interval()
    found = Interval(*np.quantile(defined, [tail, 1 - tail]).tolist())
    return found if found.has_width else Interval()
