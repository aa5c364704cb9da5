"""The 95% interval of one metric on one set of examples."""

import math

import numpy as np

from t5x_metrics._src.scoring.estimates import NORMAL, Estimate, Interval
from t5x_metrics._src.scoring.grouping import Subset
from t5x_metrics._src.scoring.resampling import (
    Clusters,
    Mean,
    Measure,
    critical_value,
    effective_count,
    jackknife,
)
from t5x_metrics._src.scoring.text_metric import TextMetric

_FEW_CASES = 3  # Up to here Wilson's bound is too high (Brown, Cai and DasGupta 2001).
_LARGEST_POWER = 700  # Of e. A larger one would overflow.


def estimate(metric: TextMetric, statistics: np.ndarray, subset: Subset) -> Estimate:
    """Takes the row statistics of all examples, `[examples, numbers]`."""
    metric = metric.on(statistics)
    measure = metric.reducer(statistics[subset.rows])
    clusters, size = subset.clusters, len(subset.rows)
    value = measure(np.ones(size))
    least, most = metric.bounds
    if metric.is_proportion and clusters.are_single:
        return Estimate(value, _scaled(proportion_interval(value / most, size), 0, most))
    if math.isfinite(most - least):
        return Estimate(value, _between_bounds(metric, measure, clusters))
    if metric.is_exponential:
        loss = _away_from(0, logarithm_of(measure), clusters)
        return Estimate(value, Interval(*map(capped_exp, loss)))
    bound = least if math.isfinite(least) else most
    return Estimate(value, _away_from(bound, measure, clusters))


def proportion_interval(share: float, size: float) -> Interval:
    """Wilson's, but Clopper and Pearson's on a side with very few cases. `size` may be a fraction.

    >>> [round(end, 3) for end in proportion_interval(1.0, 20)]
    [0.839, 1.0]
    """
    return Interval(_lower_bound(share, size), 1 - _lower_bound(1 - share, size))


def logarithm_of(measure: Measure) -> Measure:
    return lambda counts: math.log(measure(counts))


def capped_exp(power: float) -> float:
    return math.exp(min(power, _LARGEST_POWER))


def _lower_bound(share: float, size: float) -> float:
    import scipy.special

    cases = share * size
    if cases <= 0:
        return 0.0
    spread = NORMAL * math.sqrt(cases * (1 - share) + NORMAL**2 / 4)
    wilson = (cases + NORMAL**2 / 2 - spread) / (size + NORMAL**2)
    if round(cases, 9) > _FEW_CASES:
        return wilson
    return min(wilson, float(scipy.special.betaincinv(cases, size - cases + 1, 0.025)))


def _between_bounds(metric: TextMetric, measure: Measure, clusters: Clusters) -> Interval:
    """That of as many coin flips as would be as uncertain (Korn and Graubard 1998)."""
    found = jackknife(measure, clusters)
    if not math.isfinite(found.value):
        return Interval()
    least, most = metric.bounds
    span = most - least
    share = min(max((found.value - least) / span, 0.0), 1.0)
    reach = critical_value(found.degrees_of_freedom) * math.sqrt(found.variance)
    size = share * (1 - share) * (NORMAL * span / reach) ** 2 if found.varies else 0.0
    if isinstance(measure, Mean):
        shares = (measure.values - least) / span
        size = _size_for_mean(size, shares, clusters, metric.is_proportion)
    return _scaled(proportion_interval(share, size), least, most) if size else Interval()


def _away_from(bound: float, measure: Measure, clusters: Clusters) -> Interval:
    """Student's, on the logarithm of the distance from a metric's one bound.

    Such a metric has a long tail on its open side, and its errors lean that way.
    """
    found = jackknife(measure, clusters)
    if not found.varies:
        return Interval()
    freedom = min(found.degrees_of_freedom, found.freedom_of_tails())
    reach = critical_value(freedom) * math.sqrt(found.variance)
    distance = found.value - bound
    if not 0 < abs(distance) < math.inf:
        return Interval(found.value - reach, found.value + reach)
    factor = capped_exp(reach / abs(distance))
    return Interval(*sorted([bound + distance / factor, bound + distance * factor]))


def _size_for_mean(size: float, shares: np.ndarray, clusters: Clusters, is_binary: bool) -> float:
    """Moves `size` towards the worst case, in which each cluster is all right or all wrong.

    Near 0% or 100%, few clusters have the rarer outcome, and their spread shows little.
    """
    worst = effective_count(clusters.sizes)
    size = max(size, worst)
    if is_binary:
        size = min(size, clusters.examples)
    evidence = min(effective_count(clusters.sums(part)) for part in (shares, 1 - shares))
    return float(size * (worst / size) ** (1 / (1 + evidence)))


def _scaled(shares: Interval, least: float, most: float) -> Interval:
    return Interval(*(least + (most - least) * share for share in shares))
