"""Scores of a binary or multilabel classifier.

AUROC and AP need the scores in rank order. `ScoreBins` keeps them in bins that follow the data.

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
import logging
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import clu.values
import jax
import jax.numpy as jnp
import numpy as np

from t5x_metrics._src.base.arguments import require_count
from t5x_metrics._src.base.trees import Values, as_float
from t5x_metrics._src.metrics.base import Metric, merged_by, variant
from t5x_metrics._src.metrics.inputs import (
    count_and_names,
    count_into,
    divide,
    for_writers,
    library_for,
    one_per_label,
    ratio_or_zero,
    refuse_pooling,
    weigh,
    whole,
)
from t5x_metrics._src.metrics.stacks import over_leading_axes
from t5x_metrics._src.metrics.wide import add_compensated

_logger = logging.getLogger(__name__)
_TOLERANCE = 1e-3
_MOST_ERROR = 1e-2
_BETTER = {
    **dict.fromkeys(["accuracy", "precision", "recall", "f1"], "higher"),
    **dict.fromkeys(["auroc", "average_precision"], "higher"),
    **dict.fromkeys(["brier", "log_loss"], "lower"),
}
LOGITS, PROBABILITIES = 1, 2  # Flags, so that a merge of both kinds shows.
_MANTISSA_BITS = 23
_SIGN_HEIGHT = 256 + _MANTISSA_BITS + 1  # Above that of any two numbers of one sign.


class ScoreBins(Metric):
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
        merge = over_leading_axes(_merge_rankings, jnp.ndim(mine["kind"]))
        with jax.numpy_dtype_promotion("standard"):
            return merge(ScoreBins(**mine), ScoreBins(**theirs))

    def compute(self) -> dict[str, jax.Array]:
        """Gives each score as the middle of what any order inside the bins could make it."""
        on_host = library_for(self.weights) is not jnp
        return _areas(self) if on_host else jax.jit(_areas)(self)


class BinaryClassification(Metric):
    """Scores of one logit or probability an example, against labels of 0 and 1.

    `compute` returns `accuracy`, `precision`, `recall`, `f1`, `auroc`, `average_precision`,
    `brier` and `log_loss`, as scikit-learn defines them. A logit above 0, or a probability above
    0.5, predicts 1. A NaN, another label or a probability outside 0 to 1 makes the results NaN,
    but a label of -100 is left out.

    AUROC and average precision come from bins that follow the scores. `auroc_bound` and
    `average_precision_bound` are the most that each can be off, and one above 0.001 is warned of.
    Above 0.01 the result is NaN, unless fewer bins than the default were asked for.

    >>> metric = BinaryClassification.from_model_output(logits=[-2, 1, 3], labels=[0, 0, 1])
    >>> float(metric.compute()["precision"]), float(metric.compute()["auroc"])
    (0.5, 1.0)
    """

    # With `with_labels`, each field has a row for each label, and a last one for all together.
    _sums: dict[str, jax.Array]
    _ranked: ScoreBins
    better: ClassVar[Any] = {
        prefix + name: better
        for prefix in ("", "micro_", "macro_", "class_")
        for name, better in _BETTER.items()
    }
    num_labels: ClassVar[int | None] = None
    _names: ClassVar[tuple[str, ...]] = ()
    num_bins: ClassVar[int] = 8192
    _must_match = ("num_labels", "_names", "num_bins")
    _foreign_settings: ClassVar[Mapping[str, str]] = {
        "threshold": "A logit above 0 predicts 1. Subtract the threshold's logit from the logits.",
        "from_logits": "Pass either `logits` or `probabilities`.",
        "pos_label": "Pass `labels == that_label`.",
        **dict.fromkeys(
            ["num_labels", "num_classes", "multi_label", "average"],
            "`BinaryClassification.with_labels(n)` gives micro and macro averages.",
        ),
        **dict.fromkeys(
            ["thresholds", "num_thresholds", "bins", "num_bins"],
            "Use `BinaryClassification.with_bins(n)`.",
        ),
    }

    @classmethod
    def with_labels(cls, num_labels: int | Sequence[Any]) -> type[Self]:
        """Returns the multilabel class, whose inputs have a last axis of `num_labels`.

        It gives each score three times, as `micro_f1`, `macro_f1` and the vector `class_f1`.
        Given the labels' names in place of their number, writers log the vectors too.
        """
        count, names = count_and_names("num_labels", num_labels)
        return variant(cls, num_labels=count, _names=names)

    @classmethod
    def with_bins(cls, num_bins: int) -> type[Self]:
        """Returns the metric class with more bins, for tighter bounds, or fewer, for speed."""
        require_count("num_bins", num_bins, least=8)
        return variant(cls, num_bins=int(num_bins))

    @classmethod
    def empty(cls) -> Self:
        rows = (cls.num_labels + 1,) if cls.num_labels else ()
        nothing = jnp.zeros((*rows, 0), jnp.float32)
        sums = _sums(nothing, nothing > 0, nothing, LOGITS)
        return cls(sums, ScoreBins.of_nothing(rows, cls.num_bins))

    @classmethod
    def from_model_output(
        cls,
        *,
        labels: Values,
        logits: Values | None = None,
        probabilities: Values | None = None,
        mask: Values | None = None,
        weights: Values | None = None,
        **others: Any,
    ) -> Self:
        name, kind, given = "logits", LOGITS, logits
        if logits is None:
            name, kind, given = "probabilities", PROBABILITIES, probabilities
        if given is None:
            raise ValueError("BinaryClassification needs `logits` or `probabilities`.")
        advice = "Of two classes' logits, pass `logits[..., 1] - logits[..., 0]`."
        if not cls.num_labels:
            remedy = "several labels, use `BinaryClassification.with_labels({})`"
            refuse_pooling(name, given, labels, remedy)
        scores, labels = one_per_label(name, given, labels, advice)
        if cls.num_labels and labels.shape[-1:] != (cls.num_labels,):
            raise ValueError(
                f"`{name}` and `labels` need a last axis of {cls.num_labels} labels, each 0 or 1, "
                f"but have the shape {labels.shape}."
            )
        weights = cls._weights_of_labels(labels, mask, weights, others)
        scores, weights = weigh(scores, weights=weights)
        arrays = [whole(array) for array in (scores, as_float(labels), weights)]
        measure = functools.partial(_measure, kind=kind, bins=cls.num_bins)
        together = measure(*[array.ravel() for array in arrays])
        if not cls.num_labels:
            return cls(*together)
        apart = jax.vmap(measure)(*[array.reshape(-1, cls.num_labels).T for array in arrays])
        return cls(
            *jax.tree.map(lambda rows, last: jnp.concat([rows, last[None]]), apart, together)
        )

    def merge(self, other: Self) -> Self:
        summed = Metric.merge(self.replace(_ranked=None), other.replace(_ranked=None))
        return summed.replace(_ranked=self._ranked.merge(other._ranked))

    def reduce(self) -> Self:
        if self.num_labels and jnp.ndim(self._sums["weight"]) == 1:
            raise ValueError("Only stacked state can be reduced. It would merge the labels here.")
        return super().reduce()

    def compute(self) -> dict[str, jax.Array]:
        sums = self._sums
        xp = library_for(sums["weight"])
        scores = {
            "accuracy": divide(sums["right"], sums["weight"]),
            "precision": ratio_or_zero(sums["true_positive"], sums["predicted"]),
            "recall": ratio_or_zero(sums["true_positive"], sums["positive"]),
            "f1": ratio_or_zero(2 * sums["true_positive"], sums["predicted"] + sums["positive"]),
            "brier": divide(sums["squared_error"], sums["weight"]),
            "log_loss": divide(sums["log_loss"], sums["weight"]),
            **self._ranked.compute(),
        }
        is_valid = sums["weight"] > 0  # Neither empty nor NaN.
        scores = {name: xp.where(is_valid, score, xp.nan) for name, score in scores.items()}
        if self.num_labels:
            scores = _averages(scores)
        for name, bound in scores.items():
            is_checked = name.endswith("_bound") and not name.startswith("class_")
            is_known = not isinstance(bound, jax.core.Tracer)
            if is_checked and is_known and (np.asarray(bound) > _TOLERANCE).any():
                _warn_of_bound(name, self.num_bins)
            if name.endswith("_bound") and self.num_bins >= BinaryClassification.num_bins:
                result = name.removesuffix("_bound")
                scores[result] = xp.where(bound > _MOST_ERROR, xp.nan, scores[result])
        return scores

    def compute_value(self) -> clu.values.Value:
        return for_writers(self.compute(), "class_", self._names)


@functools.partial(jax.jit, static_argnames=("kind", "bins"))
def _measure(
    scores: jax.Array, labels: jax.Array, weights: jax.Array, kind: int, bins: int
) -> tuple[dict[str, jax.Array], ScoreBins]:
    is_valid = ~jnp.isnan(scores) & ((labels == 0) | (labels == 1))
    if kind == PROBABILITIES:
        is_valid &= (scores >= 0) & (scores <= 1)
    sums = _sums(scores, labels == 1, weights, kind)
    sums["weight"] = jnp.where((is_valid | (weights == 0)).all(), sums["weight"], jnp.nan)
    return sums, _rank(scores, labels == 1, jnp.where(is_valid, weights, 0), kind, bins)


def _sums(
    scores: jax.Array, is_positive: jax.Array, weights: jax.Array, kind: int
) -> dict[str, jax.Array]:
    if kind == LOGITS:
        is_predicted = scores > 0
        against = jnp.where(is_positive, -scores, scores)
        error, loss = jax.nn.sigmoid(against), jax.nn.softplus(against)
    else:
        is_predicted = scores > 0.5
        # As in scikit-learn, 0 and 1 cost no infinity.
        epsilon = float(jnp.finfo(scores.dtype).eps)
        clipped = scores.clip(epsilon, 1 - epsilon)
        error = jnp.where(is_positive, 1 - scores, scores)
        loss = -jnp.where(is_positive, jnp.log(clipped), jnp.log1p(-clipped))
    terms = {
        "weight": jnp.ones_like(weights),
        "right": is_predicted == is_positive,
        "positive": is_positive,
        "predicted": is_predicted,
        "true_positive": is_predicted & is_positive,
        "squared_error": error**2,
        "log_loss": loss,
    }
    return {name: (term.astype(weights.dtype) * weights).sum(-1) for name, term in terms.items()}


def _averages(scores: dict[str, jax.Array]) -> dict[str, jax.Array]:
    """A macro average is over the labels that have the score, and NaN after bad input."""
    averages = {}
    for name, rows in scores.items():
        xp = library_for(rows)
        by_label = rows[..., :-1]
        macro = divide(xp.nansum(by_label, axis=-1), (~xp.isnan(by_label)).sum(axis=-1))
        averages[f"micro_{name}"] = rows[..., -1]
        averages[f"macro_{name}"] = xp.where(xp.isnan(rows[..., -1]), xp.nan, macro)
        averages[f"class_{name}"] = by_label
    return averages


@functools.cache
def _warn_of_bound(name: str, num_bins: int) -> None:
    _logger.warning(
        "The `%s` of BinaryClassification may be off by more than %g, since %d bins are too few "
        "for these scores. `%s` says by how much. Use `with_bins(%d)`, or for the exact value a "
        "`CollectingMetric` in evaluation.",
        name.removesuffix("_bound"),
        _TOLERANCE,
        num_bins,
        name,
        4 * num_bins,
    )


def _areas(ranking: ScoreBins) -> dict[str, jax.Array]:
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
def _rank(
    scores: jax.Array, is_positive: jax.Array, weights: jax.Array, kind: int, bins: int
) -> ScoreBins:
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
    return ScoreBins(totals, jnp.zeros_like(totals), levels, jnp.int32(kind), lowest, highest)


@jax.jit
def _merge_rankings(a: ScoreBins, b: ScoreBins) -> ScoreBins:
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
    return ScoreBins(weights, residuals, levels, kind, lowest, highest)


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
