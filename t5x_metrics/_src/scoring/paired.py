"""The difference of two systems on the same examples, each from one run or from several seeds."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from t5x_metrics._src.scoring.bootstrap import SEED, Mean, Measure, dot
from t5x_metrics._src.scoring.clusters import (
    Clusters,
    Jackknife,
    critical_value,
    effective_count,
    jackknife,
)
from t5x_metrics._src.scoring.estimates import Estimate, Interval
from t5x_metrics._src.scoring.text_metric import TextMetric

Side = Sequence[np.ndarray]  # For each seed, the metric's row statistics.
LEVEL = 0.05
_POWER = 0.8
_FEWEST_CLUSTERS = 6  # Five can be swapped in 32 ways, which gives no p below 2 / 32.
_FEWEST_GAINS = 7.9  # On average, for six or more to show 80 times in 100.
_SWAPS_AT_ONCE = 1_000_000


class Difference(NamedTuple):
    """B - A.

    Attributes:
      detectable: the true difference that a test like this one finds 80 times in 100. It is NaN
        if none would be found, or if the examples do not tell.
    """

    interval: Interval
    p_value: float
    detectable: float


class _Noise(NamedTuple):
    """The variance of a mean over examples and seeds, in parts with their degrees of freedom.

    Attributes:
      examples: if these very runs were given other examples.
      seeds: if other seeds were given these very examples.
      shared: what `examples` and `seeds` both hold: each run's own luck on each example.
    """

    examples: float
    examples_freedom: float
    seeds: float = 0.0
    seeds_freedom: float = math.inf
    shared: float = 0.0

    def reach(self, level: float = LEVEL) -> float:
        """Half an interval."""
        return self._standard_errors(lambda freedom: critical_value(freedom, level))

    def detectable(self) -> float:
        return self._standard_errors(_errors_to_detect) if self.reach() > 0 else math.nan

    def _standard_errors(self, how_many: Callable[[float], float]) -> float:
        """Each part brings its own number, by its degrees of freedom (Cochran and Cox).

        With one for both, a few seeds that agree by chance would count for too much.
        """
        of_examples = how_many(self.examples_freedom)
        alone = of_examples * math.sqrt(self.examples)
        if not self.seeds > 0 or math.isnan(alone):
            return alone
        rest = max(0.0, self.examples - self.shared)
        weighted = how_many(self.seeds_freedom) * self.seeds + of_examples * rest
        return max(alone, weighted / math.sqrt(self.seeds + rest))

    def p_value(self, difference: float) -> float:
        """The level at which the interval ends at 0."""
        if math.isnan(self.reach()):
            return math.nan
        if not difference:
            return 1.0
        low, high = -40.0, 0.0  # Logarithms of the level.
        for _ in range(30):
            middle = (low + high) / 2
            if self.reach(math.exp(middle)) < abs(difference):
                high = middle
            else:
                low = middle
        return math.exp(high)


def difference(
    metric: TextMetric, a: Side, b: Side, clusters: Clusters, *, is_slice: bool = False
) -> Difference:
    """A slice gets fewer swaps, since there may be hundreds of slices."""
    value, noise = _contrast(metric, [(-1, a), (1, b)], clusters)
    least, most = metric.bounds
    interval = _within(value, noise.reach(), least - most, most - least)
    detectable = noise.detectable()
    if len(a) > 1 or len(b) > 1:
        return Difference(interval, noise.p_value(value), detectable)

    if clusters.count < _FEWEST_CLUSTERS:
        detectable = math.nan
    elif metric.is_proportion:
        one_example = 100 / clusters.examples  # Counts are whole, which costs the test that much.
        detectable = max(detectable + one_example, _FEWEST_GAINS * one_example)
    swaps = 999 if is_slice or clusters.examples > 10_000 else 9999
    both = metric.reducer(np.concatenate([*a, *b]))
    return Difference(interval, _swap_test(both, clusters, swaps), detectable)


def over_seeds(metric: TextMetric, runs: Side, clusters: Clusters) -> Estimate:
    """The runs' mean, with an interval that covers the choice of examples and of seeds."""
    value, noise = _contrast(metric, [(1, runs)], clusters)
    interval = _within(value, noise.reach(), *metric.bounds)
    return Estimate(value, interval if interval.has_width else Interval())


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusts them so that a true null among them falls below a level at most that often.

    >>> holm([0.01, 0.04, 0.03])
    [0.03, 0.06, 0.06]
    """
    order = np.argsort(p_values)
    scaled = np.asarray(p_values)[order] * np.arange(len(order), 0, -1)
    adjusted = np.empty(len(order))
    adjusted[order] = np.minimum(1, np.maximum.accumulate(scaled))
    return adjusted.tolist()


def _swap_test(both: Measure, clusters: Clusters, swaps: int) -> float:
    """How often swapping A's and B's outputs at random gives as large a difference, either way.

    `both` measures A's examples followed by B's. A cluster is swapped as a whole. Unlike a p-value
    from a standard error, this one holds its level on any number of examples or clusters.
    """
    as_they_are = np.repeat([0.0, 1.0], clusters.examples)
    observed = abs(both(as_they_are) - both(1 - as_they_are))
    if isinstance(both, Mean):
        a, b = np.split(both.values, 2)
        gains = clusters.sums(b - a) / clusters.examples
        gains = gains[gains != 0]
        if len(np.unique(np.abs(gains))) < 2:
            return _sign_test(gains)
        swapped = _sums_with_random_signs(gains, swaps)
    else:
        swapped = _swapped_gaps(both, clusters, swaps)
    gaps = np.abs(np.fromiter(swapped, np.float64))
    # Ties count, whatever rounding does to them, and so does a gap that is undefined.
    as_large = swaps - np.count_nonzero(gaps < observed * (1 - 1e-9) - 1e-12)
    p_value = (as_large + 1) / (swaps + 1)
    if as_large or not gaps.any():
        return float(p_value)
    # A floor would keep any difference from being significant once it is adjusted for many tests.
    # This far out, the normal tail is heavier than that of a sum of random signs.
    return min(p_value, math.erfc(observed / math.sqrt(2 * dot(gaps, gaps) / swaps)))


def _errors_to_detect(freedom: float) -> float:
    """The difference, in estimated standard errors, that a t test finds with the wanted power.

    An estimate from few values is more often too low than too high, so it is taken for a median.
    """
    import scipy.special

    noncentrality = scipy.special.nctdtrinc(freedom, 1 - _POWER, critical_value(freedom, LEVEL))
    median_variance = scipy.special.chdtri(freedom, 0.5) / freedom
    return float(noncentrality / math.sqrt(median_variance))


def _sign_test(gains: np.ndarray) -> float:
    """Counts every swap of gains that are all of one size. For accuracy, it is McNemar's test."""
    import scipy.special

    rarer = min(np.count_nonzero(gains > 0), np.count_nonzero(gains < 0))
    return min(1.0, 2 * float(scipy.special.bdtr(rarer, len(gains), 0.5)))


def _sums_with_random_signs(gains: np.ndarray, swaps: int) -> Iterator[float]:
    rng = np.random.default_rng(SEED)
    at_once = max(1, _SWAPS_AT_ONCE // len(gains))
    for start in range(0, swaps, at_once):
        swapped = rng.integers(2, size=(min(at_once, swaps - start), len(gains)), dtype=bool)
        yield from (gains.sum() - 2 * np.einsum("ji,i", swapped, gains)).tolist()


def _swapped_gaps(both: Measure, clusters: Clusters, swaps: int) -> Iterator[float]:
    rng = np.random.default_rng(SEED)
    for _ in range(swaps):
        swapped = (rng.random(clusters.count) < 0.5)[clusters.ids]
        counts = np.concatenate([swapped, ~swapped], dtype=np.float64)
        yield both(counts) - both(1 - counts)


def _contrast(
    metric: TextMetric, sides: Sequence[tuple[int, Side]], clusters: Clusters
) -> tuple[float, _Noise]:
    """The sum of each side's mean times its sign."""
    by_side = [[jackknife(metric.reducer(run), clusters) for run in runs] for _, runs in sides]
    signs = [sign for sign, _ in sides]
    means = [np.mean([run.value for run in runs]) for runs in by_side]
    value = float(np.dot(signs, means))
    if any(math.isnan(run.variance) for runs in by_side for run in runs):
        return value, _Noise(math.nan, math.nan)
    moves = np.einsum("s,si", signs, [_mean_moves(runs) for runs in by_side])
    variance = dot(moves, moves)
    if metric.is_proportion:
        outcomes = sum(sign * np.mean(runs, axis=0)[:, 0] for sign, runs in sides)
        variance += _unseen_variance(np.asarray(outcomes), clusters)
    of_examples = _Noise(variance, by_side[0][0].degrees_of_freedom)
    return value, _with_seeds(of_examples, by_side)


def _with_seeds(noise: _Noise, by_side: Sequence[Sequence[Jackknife]]) -> _Noise:
    """A side with one run is taken to vary between seeds as the other does."""
    several = [runs for runs in by_side if len(runs) > 1]
    lone_runs = len(by_side) - len(several)
    parts, shared = [], 0.0
    for runs in several:
        weight = 1 / len(runs) + lone_runs
        parts.append(weight * float(np.var([run.value for run in runs], ddof=1)))
        own_luck = (np.array([run.moves for run in runs]) - _mean_moves(runs)).ravel()
        shared += weight * dot(own_luck, own_luck) / (len(runs) - 1)
    if not any(parts):
        return noise
    squares = sum(part**2 / (len(runs) - 1) for part, runs in zip(parts, several, strict=True))
    welch = sum(parts) ** 2 / squares
    return noise._replace(seeds=sum(parts), seeds_freedom=welch, shared=shared)


def _mean_moves(runs: Sequence[Jackknife]) -> np.ndarray:
    return np.mean([run.moves for run in runs], axis=0)


def _unseen_variance(outcomes: np.ndarray, clusters: Clusters) -> float:
    """Where few examples stand out, more may that were not drawn.

    Adds one such example (Agresti and Min 2005), and up to a whole cluster as those seen get few.
    """
    seen = np.count_nonzero(clusters.sums(outcomes != np.median(outcomes)))
    one_example = (100 / clusters.examples) ** 2
    one_cluster = 100**2 / (effective_count(clusters.sizes) * clusters.count)
    return float(one_example + 0.5**seen * one_cluster)


def _within(value: float, reach: float, least: float, most: float) -> Interval:
    if math.isnan(reach):
        return Interval()
    return Interval(max(least, value - reach), min(most, value + reach))
