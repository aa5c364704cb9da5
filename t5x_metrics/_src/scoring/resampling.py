"""Resamples examples or their clusters: the seeded bootstrap and the jackknife.

A metric comes here as a `Measure`: its value when example `i` is taken `counts[i]` times. So text
is tokenised once, and a resample is one vector of counts.

With few or uneven clusters a percentile bootstrap is far too narrow. The jackknife's variance with
Student's t is not (MacKinnon, Nielsen and Webb 2023), and it takes one call for each cluster.
"""

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from t5x_metrics._src.scoring.estimates import Interval

Measure = Callable[[np.ndarray], float]
RESAMPLES = 1000
SEED = 0
_TAIL = 0.025
_LEAST_TAIL = 2 / RESAMPLES
_MOST_CALLS = 500  # Of a measure. More clusters are left out in as many random groups.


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


class Clusters:
    """Takes a number for each example, which those of one cluster share.

    Attributes:
      ids: each example's cluster, counted from 0.
      sizes: each cluster's examples.
    """

    def __init__(self, keys: np.ndarray) -> None:
        self.ids = np.unique_inverse(keys).inverse_indices
        self.sizes = np.bincount(self.ids)
        self.count, self.examples = len(self.sizes), len(keys)

    @property
    def are_single(self) -> bool:
        return self.count == self.examples

    def sums(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.ids, values)

    def degrees_of_freedom(self) -> float:
        """Bell and McCaffrey's, for a mean: one less than `count`, and fewer if they are uneven."""
        if self.count < 2:
            return math.nan
        shares = self.sizes / self.examples
        leverages = shares**2 / (1 - shares)
        return float(1 / (dot(shares, shares) + leverages.sum() ** 2 - dot(leverages, leverages)))


class Jackknife(NamedTuple):
    """A metric's value, and how far it moves without each cluster.

    The moves are scaled so that their squares add up to the variance. Those of a sum or a
    difference of metrics are the sum or difference of theirs.
    """

    value: float
    moves: np.ndarray
    degrees_of_freedom: float

    @property
    def variance(self) -> float:
        return dot(self.moves, self.moves)

    @property
    def varies(self) -> bool:
        """By more than rounding. It does not if the variance is NaN."""
        return math.sqrt(self.variance) > 1e-12 * abs(self.value)

    def freedom_of_tails(self) -> float:
        """Satterthwaite's degrees of freedom: few, if a few clusters give most of the variance."""
        excess = 1 / effective_count(self.moves**2) - 1 / len(self.moves)
        return 2 / excess if excess > 0 else math.inf


def jackknife(measure: Measure, clusters: Clusters) -> Jackknife:
    """The variance is NaN with one cluster, or if the metric is undefined without one of them."""
    value = measure(np.ones(clusters.examples))
    if clusters.count < 2 or not math.isfinite(value):
        return Jackknife(value, np.full(1, math.nan), math.nan)
    if isinstance(measure, Mean):
        moves = clusters.sums(value - measure.values) / (clusters.examples - clusters.sizes)
    else:
        if clusters.count > _MOST_CALLS:
            groups = np.random.default_rng(SEED).permutation(clusters.count) % _MOST_CALLS
            clusters = Clusters(groups[clusters.ids])
        others = (
            (clusters.ids != left_out).astype(np.float64) for left_out in range(clusters.count)
        )
        moves = np.array([measure(counts) - value for counts in others])
    scale = math.sqrt(1 - 1 / clusters.count)
    return Jackknife(value, scale * moves, clusters.degrees_of_freedom())


def effective_count(amounts: np.ndarray) -> float:
    """Kish's: as many equal amounts would be as concentrated as these.

    >>> effective_count(np.array([5, 5, 5, 0])), effective_count(np.array([3, 1]))
    (3.0, 1.6)
    """
    return float(amounts.sum()) ** 2 / dot(amounts, amounts) if amounts.any() else 0.0


def critical_value(degrees_of_freedom: float, level: float = 0.05) -> float:
    """Student's t, two-sided."""
    import scipy.special

    return -float(scipy.special.stdtrit(degrees_of_freedom, level / 2))
