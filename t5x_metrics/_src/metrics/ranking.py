"""Scores in rank order, in a fixed number of bins that follow the data. They give AUROC and AP.

Fixed edges would put scores of 20 ± 0.5 into a few bins, and edges at quantiles would depend on
the order of the batches. So only occupied bins are kept, and neighbouring scores share one unless
any of three rules parts them. Each rule has a share of the bins, and is as fine as that allows:

- The highest distinct scores each have a bin, since average precision turns on their exact order.
- A grid whose step is a power of two serves any scale and offset. An outlier takes one bin of it.
- A grid of so many significant bits serves scores that span orders of magnitude.

More data only makes a rule coarser, and a coarser grid's cells are unions of a finer one's. So the
bins depend on the set of scores alone, and not on how it was split or ordered.
"""

import functools
from typing import Self

import jax
import jax.numpy as jnp

from t5x_metrics._src.metrics.base import Metric, merged_by
from t5x_metrics._src.metrics.inputs import count_into, divide, library_for
from t5x_metrics._src.metrics.stacks import over_leading_axes
from t5x_metrics._src.metrics.wide import add_compensated

LOGITS, PROBABILITIES = 1, 2  # Flags, so that a merge of both kinds shows.
_MANTISSA_BITS = 23
_SIGN_HEIGHT = 256 + _MANTISSA_BITS + 1  # Above that of any two numbers of one sign.


class Ranking(Metric):
    """The weight of each class in bins of rising scores. Leading axes are a stack.

    Attributes:
      lowest: `[bins]`, each bin's lowest score. Unused bins come last, and have infinity.
      highest: `[bins]`. Where it equals `lowest`, the bin holds true ties and loses nothing.
      weights: `[bins, 2]`, of negatives and positives.
      residuals: `[bins, 2]`, what rounding took from `weights`.
      levels: `[2]`, how coarse the two grids are.
      kind: `LOGITS` or `PROBABILITIES`.
    """

    weights: jax.Array
    residuals: jax.Array
    levels: jax.Array = merged_by(jnp.maximum, empty=0)
    kind: jax.Array = merged_by(jnp.bitwise_or, empty=0)
    lowest: jax.Array = merged_by(jnp.minimum, empty=jnp.inf)
    highest: jax.Array = merged_by(jnp.maximum, empty=-jnp.inf)

    @classmethod
    def of_nothing(cls, stack: tuple[int, ...], bins: int) -> Self:
        """Returns the state before any data."""
        return cls(
            lowest=jnp.full((*stack, bins), jnp.inf, jnp.float32),
            highest=jnp.full((*stack, bins), -jnp.inf, jnp.float32),
            weights=jnp.zeros((*stack, bins, 2), jnp.float32),
            residuals=jnp.zeros((*stack, bins, 2), jnp.float32),
            levels=jnp.zeros((*stack, 2), jnp.int32),
            kind=jnp.zeros(stack, jnp.int32),
        )

    def merge(self, other: Self) -> Self:
        mine, theirs = self._match_shapes(other)
        merge = over_leading_axes(_merge, jnp.ndim(mine["kind"]))
        with jax.numpy_dtype_promotion("standard"):
            return merge(Ranking(**mine), Ranking(**theirs))

    def compute(self) -> dict[str, jax.Array]:
        """Gives each score as the middle of what any order inside the bins could make it."""
        on_host = library_for(self.weights) is not jnp
        return _scores(self) if on_host else jax.jit(_scores)(self)


def _scores(ranking: Ranking) -> dict[str, jax.Array]:
    xp = library_for(ranking.weights)
    weights = (ranking.weights + ranking.residuals)[..., ::-1, :]  # From the highest score down.
    weights = divide(weights, weights.sum(axis=(-2, -1), keepdims=True))
    is_mixed = (ranking.lowest < ranking.highest)[..., ::-1]
    negative, positive = weights[..., 0], weights[..., 1]
    false, true = negative.cumsum(axis=-1), positive.cumsum(axis=-1)  # With each bin's own.

    def over_positives(values: jax.Array) -> jax.Array:
        mean = divide(xp.where(positive == 0, 0, positive * values).sum(axis=-1), true[..., -1])
        return xp.where(ranking.kind == LOGITS | PROBABILITIES, xp.nan, mean)

    def precision(hits: jax.Array, misses: jax.Array) -> jax.Array:
        return xp.where(misses <= 0, 1, divide(hits, hits + misses))

    tied = precision(true, false)
    best = xp.where(is_mixed, precision(true, false - negative), tied)
    # Precision is concave in the hits, so the mean of its two ends is a lower bound.
    worst = xp.where(is_mixed, (precision(true - positive, false) + tied) / 2, tied)
    all_negatives = false[..., -1:]
    return {
        "auroc": over_positives(1 - divide(false - negative / 2, all_negatives)),
        "auroc_bound": over_positives(divide(xp.where(is_mixed, negative / 2, 0), all_negatives)),
        "average_precision": over_positives((best + worst) / 2),
        "average_precision_bound": over_positives((best - worst) / 2),
    }


@functools.partial(jax.jit, static_argnames=("kind", "bins"))
def rank(
    scores: jax.Array, is_positive: jax.Array, weights: jax.Array, kind: int, bins: int
) -> Ranking:
    """Bins `[n]` scores. Those that weigh nothing are left out."""
    largest = jnp.finfo(scores.dtype).max
    scores = jnp.where(scores == 0, 0, scores.clip(-largest, largest))  # One zero, without a sign.
    scores = jnp.where(weights == 0, jnp.inf, scores)
    order = jnp.argsort(scores, stable=False)
    scores = scores[order]
    index, levels = _assign_bins(scores, jnp.zeros(2, jnp.int32), jnp.int32(kind), bins)
    cells = 2 * index + is_positive[order].astype(jnp.int32)
    totals = count_into(2 * bins, cells, weights[order]).reshape(bins, 2)
    lowest, highest = _extremes(index, scores, scores, bins)
    return Ranking(totals, jnp.zeros_like(totals), levels, jnp.int32(kind), lowest, highest)


@jax.jit
def _merge(a: Ranking, b: Ranking) -> Ranking:
    bins, kind = len(a.lowest), a.kind | b.kind
    lowest = jnp.concat([a.lowest, b.lowest])
    places = _places_in_order(a.lowest, b.lowest)
    in_order = jnp.zeros_like(lowest).at[places].set(lowest)
    index, levels = _assign_bins(in_order, jnp.maximum(a.levels, b.levels), kind, bins)
    index = index[places]

    def moved(weights: jax.Array, side: int) -> jax.Array:
        return jax.ops.segment_sum(weights, index.reshape(2, bins)[side], bins)

    residuals = moved(a.residuals, 0) + moved(b.residuals, 1)
    weights, residuals = add_compensated(moved(a.weights, 0), residuals, moved(b.weights, 1))
    lowest, highest = _extremes(index, lowest, jnp.concat([a.highest, b.highest]), bins)
    return Ranking(weights, residuals, levels, kind, lowest, highest)


def _places_in_order(a: jax.Array, b: jax.Array) -> jax.Array:
    """Where each of two sorted arrays' values goes in their sorted union. A sort costs more."""
    own = jnp.arange(len(a), dtype=jnp.int32)
    before_b = jnp.searchsorted(a, b, side="right")
    before_a = jnp.zeros_like(own).at[before_b].add(1, mode="drop").cumsum(dtype=jnp.int32)
    return jnp.concat([own + before_a, own + before_b])


def _extremes(
    index: jax.Array, lowest: jax.Array, highest: jax.Array, bins: int
) -> tuple[jax.Array, jax.Array]:
    return jax.ops.segment_min(lowest, index, bins), jax.ops.segment_max(highest, index, bins)


def _assign_bins(
    scores: jax.Array, levels: jax.Array, kind: jax.Array, bins: int
) -> tuple[jax.Array, jax.Array]:
    """Returns each sorted score's bin, or `bins` for infinity, and the grids' new levels."""
    is_used = scores < jnp.inf
    previous = jnp.concat([scores[:1], scores[:-1]])
    is_new = is_used & (scores != previous)
    starts_bin = is_new & (jax.lax.cumsum(is_new.astype(jnp.int32), reverse=True) <= bins // 8)
    grids = zip(_heights(previous, scores, kind), levels, (bins * 5 // 8, bins // 4), strict=True)
    new_levels = []
    for heights, level, share in grids:
        # Level 0 parts all distinct scores, even those that the grids cannot tell apart.
        heights = jnp.where(is_new, heights + 1, 0)
        at_height = jnp.zeros(_SIGN_HEIGHT + 2, jnp.int32).at[heights].add(1)
        above_level = jax.lax.cumsum(at_height[1:], reverse=True)
        level = jnp.maximum(level, (above_level >= share).sum(dtype=jnp.int32))
        starts_bin |= heights > level
        new_levels.append(level)
    return jnp.where(is_used, starts_bin.cumsum(dtype=jnp.int32), bins), jnp.stack(new_levels)


def _heights(low: jax.Array, high: jax.Array, kind: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The coarsest level at which each grid parts two scores: the highest bit that differs."""
    a, b = (_bits(jnp.where(kind == PROBABILITIES, _log_odds(x), x)) for x in (low, high))
    significant = 32 - jax.lax.clz(a ^ b)
    exponent = jnp.maximum(a & 0x7FFFFFFF, b & 0x7FFFFFFF) >> _MANTISSA_BITS
    absolute = jnp.maximum(exponent, 1) + jnp.minimum(significant, _MANTISSA_BITS + 1)
    absolute = jnp.where(significant == 32, _SIGN_HEIGHT, absolute)
    return jnp.where(significant == 0, 0, absolute), significant


def _log_odds(probabilities: jax.Array) -> jax.Array:
    """Roughly, and in other units. Unlike `log`, a float's bits are sure to keep the order."""
    distance = _bits(jnp.float32(0.5)) - _bits(jnp.minimum(probabilities, 1 - probabilities))
    return jnp.where(probabilities < 0.5, -distance, distance).astype(probabilities.dtype)


def _bits(values: jax.Array) -> jax.Array:
    return jax.lax.bitcast_convert_type(values.astype(jnp.float32), jnp.int32)
