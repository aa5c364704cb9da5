"""The difference of two systems on the same examples, each from one run or from several seeds.

An interval and its p-value always come from one method: p is the level at which the interval would
end at 0.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from t5x_metrics._src.scoring.estimates import Estimate, Interval
from t5x_metrics._src.scoring.intervals import capped_exp, logarithm_of
from t5x_metrics._src.scoring.resampling import (
    Clusters,
    Jackknife,
    Measure,
    critical_value,
    dot,
    effective_count,
    jackknife,
)
from t5x_metrics._src.scoring.text_metric import TextMetric

Side = Sequence[np.ndarray]  # For each seed, the metric's row statistics.
LEVEL = 0.05
_FAR_OUT = 0.01  # A p-value. It is below `LEVEL`, so no 95% interval depends on it.
_POWER = 0.8
_QUANTILES = (np.arange(1000) + 0.5) / 1000  # Stand for a distribution in an integral.


class Difference(NamedTuple):
    """B - A.

    Attributes:
      least_p: the lowest p-value that any outputs could get on these examples.
      detectable_at: from a level, to the true difference that a test like this one finds there 80
        times in 100. It is NaN if none would be found, or if the examples do not tell.
    """

    interval: Interval
    p_value: float
    least_p: float
    detectable_at: Callable[[float], float]

    @property
    def detectable(self) -> float:
        return self.detectable_at(LEVEL)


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

    def detectable(self, level: float) -> float:
        import scipy.special

        if not self.reach() > 0:
            return math.nan
        found = self._standard_errors(lambda f: _errors_to_detect(f, critical_value(f, level)))
        if level >= _FAR_OUT:
            return found
        # There, the tail of swaps must pass the level too.
        freedom, z_squared = self.examples_freedom, scipy.special.ndtri(level / 2) ** 2
        if z_squared >= freedom + 1:
            return math.nan
        critical = math.sqrt(freedom * z_squared / (freedom + 1 - z_squared))
        return max(found, _errors_to_detect(freedom, critical) * math.sqrt(self.examples))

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

        def leaves_out_0(log_level: float) -> bool:
            return self.reach(math.exp(log_level)) < abs(difference)

        return max(math.exp(_where_true_from(leaves_out_0, -40, 0)), self.far_tail(difference))

    def far_tail(self, difference: float) -> float:
        """Far out, where adjusted p-values are decided, Student's tail is too thin for a few
        examples that are mostly right or wrong. That of swapping the runs' outputs is not.
        """
        freedom, error = self.examples_freedom, math.sqrt(self.examples) / difference
        z_squared = (freedom + 1) / (1 + freedom * error * error)
        return min(math.erfc(math.sqrt(z_squared / 2)), _FAR_OUT)


def difference(metric: TextMetric, a: Side, b: Side, clusters: Clusters) -> Difference:
    metric = metric.on(*a, *b)
    values, by_side = zip(*(_jackknives(metric, runs, clusters) for runs in (a, b)), strict=True)
    gap, noise = values[1] - values[0], _noise(metric, [a, b], by_side, [-1, 1], clusters)
    least, most = metric.bounds
    middle, is_counted = sum(values) / 2, metric.is_proportion and len(a) == len(b) == 1
    # Among equal systems, one wins on every cluster this often. So no test can give less.
    least_p = 2.0 ** (1 - clusters.count)

    def detectable(level: float) -> float:
        found = noise.detectable(level)
        if least_p >= level:
            return math.nan
        if is_counted:
            one_example = most / clusters.examples  # Whole counts cost the test that much.
            found = float(np.fmax(found + one_example, _fewest_gains(level) * one_example))
        if metric.is_exponential:
            return _exponential_gap(middle, found)
        return float(np.minimum(found, most - least))

    if is_counted and clusters.are_single:
        return Difference(*_mcnemar(b[0][:, 0] - a[0][:, 0], most), least_p, detectable)

    least_p = max(least_p, noise.far_tail(math.inf))
    p_value = max(noise.p_value(gap), least_p)
    if least_p > LEVEL or math.isnan(p_value):
        return Difference(Interval(), p_value, least_p, lambda level: math.nan)
    if not metric.is_exponential:
        interval = _within(gap, noise.reach(), least - most, most - least)
        return Difference(interval, p_value, least_p, detectable)

    # e^b - e^a has the sign of b - a, and a size that also depends on where the two lie.
    reach = _noise(metric, [a, b], by_side, [0.5, 0.5], clusters).reach()
    ends = [
        _exponential_gap(place, distance)
        for place in (middle - reach, middle + reach)
        for distance in (gap - noise.reach(), gap + noise.reach())
    ]
    return Difference(Interval(min(ends), max(ends)), p_value, least_p, detectable)


def over_seeds(metric: TextMetric, runs: Side, clusters: Clusters) -> Estimate:
    """The runs' mean, with an interval that covers the choice of examples and of seeds."""
    metric = metric.on(*runs)
    value, jackknives = _jackknives(metric, runs, clusters)
    reach = _noise(metric, [runs], [jackknives], [1], clusters).reach()
    if metric.is_exponential:
        interval = Interval(*map(capped_exp, _within(value, reach, 0, math.inf)))
        value = float(np.exp(value))
    else:
        interval = _within(value, reach, *metric.bounds)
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


def _mcnemar(changes: np.ndarray, span: float) -> tuple[Interval, float]:
    """The exact test of outcomes that are 0 or `span`, and an interval that agrees with it."""
    import scipy.special

    gains, losses = int(np.sum(changes > 0)), int(np.sum(changes < 0))
    ties = len(changes) - gains - losses
    low, high = _least_gain(gains, losses, ties), -_least_gain(losses, gains, ties)
    p_value = 2 * float(scipy.special.bdtr(min(gains, losses), gains + losses, 0.5))
    return Interval(span * low, span * high), min(1.0, p_value)


@functools.lru_cache(4096)  # Slices and subjects often have the same counts.
def _least_gain(gains: int, losses: int, ties: int) -> float:
    """Clopper and Pearson's bound, for three outcomes: a quantile of Dirichlet's distribution of
    their shares, after one more loss. Its tail below 0 is that of McNemar's test.
    """
    import scipy.special

    if not gains:
        return -float(scipy.special.betaincinv(losses + 1, ties, 1 - LEVEL / 2) if ties else 1)
    changed = scipy.special.betaincinv(gains + losses + 1, ties, _QUANTILES) if ties else 1.0

    def tail(net_gain: float) -> float:
        share_of_gains = np.clip((1 + net_gain / changed) / 2, 0, 1)
        return float(np.mean(scipy.special.betainc(gains, losses + 1, share_of_gains)))

    return _where_true_from(lambda net_gain: tail(net_gain) > LEVEL / 2, -1, 1)


def _where_true_from(holds: Callable[[float], bool], low: float, high: float) -> float:
    for _ in range(32):
        middle = (low + high) / 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high


def _exponential_gap(middle: float, distance: float) -> float:
    return capped_exp(middle + distance / 2) - capped_exp(middle - distance / 2)


def _fewest_gains(level: float) -> float:
    """On average, for as many to show with the wanted power as a sign test needs."""
    import scipy.special

    return float(scipy.special.gammaincinv(math.ceil(1 - math.log2(level)), _POWER))


def _errors_to_detect(freedom: float, critical: float) -> float:
    """The difference, in estimated standard errors, that a t test finds with the wanted power.

    An estimate from few values is more often too low than too high, so it is taken for a median.
    """
    import scipy.special

    noncentrality = scipy.special.nctdtrinc(freedom, 1 - _POWER, critical)
    median_variance = scipy.special.chdtri(freedom, 0.5) / freedom
    return float(noncentrality / math.sqrt(median_variance))


def _jackknives(
    metric: TextMetric, runs: Side, clusters: Clusters
) -> tuple[float, list[Jackknife]]:
    """The runs' mean, and each one's. An exponential metric's are logarithms."""
    measures: list[Measure] = [metric.reducer(run) for run in runs]
    mean = float(np.mean([measure(np.ones(clusters.examples)) for measure in measures]))
    if metric.is_exponential:
        mean, measures = math.log(mean), list(map(logarithm_of, measures))
    return mean, [jackknife(measure, clusters) for measure in measures]


def _noise(
    metric: TextMetric,
    sides: Sequence[Side],
    by_side: Sequence[Sequence[Jackknife]],
    weights: Sequence[float],
    clusters: Clusters,
) -> _Noise:
    """Of the weighted sum of the sides' means. The weights are all of one size."""
    if not all(math.isfinite(run.variance) for runs in by_side for run in runs):
        return _Noise(math.nan, math.nan)
    moves = np.einsum("s,si", weights, [_mean_moves(runs) for runs in by_side])
    variance = dot(moves, moves)
    if metric.is_proportion:
        outcomes = np.einsum("s,si", weights, [np.mean(runs, axis=0)[:, 0] for runs in sides])
        variance += metric.bounds[1] ** 2 * _unseen_variance(outcomes, clusters)
    of_examples = _Noise(variance, by_side[0][0].degrees_of_freedom)
    return _with_seeds(of_examples, by_side, weights[0] ** 2)


def _with_seeds(noise: _Noise, by_side: Sequence[Sequence[Jackknife]], scale: float) -> _Noise:
    """A side with one run is taken to vary between seeds as the other does."""
    several = [runs for runs in by_side if len(runs) > 1]
    lone_runs = len(by_side) - len(several)
    parts, shared = [], 0.0
    for runs in several:
        weight = scale * (1 / len(runs) + lone_runs)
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
    one_example = 1 / clusters.examples**2
    one_cluster = 1 / (effective_count(clusters.sizes) * clusters.count)
    return float(one_example + 0.5**seen * one_cluster)


def _within(value: float, reach: float, least: float, most: float) -> Interval:
    if math.isnan(reach):
        return Interval()
    return Interval(max(least, value - reach), min(most, value + reach))
