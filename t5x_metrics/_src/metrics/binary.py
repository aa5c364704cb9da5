"""Scores of a binary or multilabel classifier."""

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
from t5x_metrics._src.metrics import ranking
from t5x_metrics._src.metrics.base import Metric, variant
from t5x_metrics._src.metrics.inputs import (
    count_and_names,
    divide,
    for_writers,
    library_for,
    one_per_label,
    ratio_or_zero,
    refuse_pooling,
    weigh,
    whole,
)

_logger = logging.getLogger(__name__)
_TOLERANCE = 1e-3
_MOST_ERROR = 1e-2
_BETTER = {
    **dict.fromkeys(["accuracy", "precision", "recall", "f1"], "higher"),
    **dict.fromkeys(["auroc", "average_precision"], "higher"),
    **dict.fromkeys(["brier", "log_loss"], "lower"),
}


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
    _ranked: ranking.Ranking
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
        sums = _sums(nothing, nothing > 0, nothing, ranking.LOGITS)
        return cls(sums, ranking.Ranking.of_nothing(rows, cls.num_bins))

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
        name, kind, given = "logits", ranking.LOGITS, logits
        if logits is None:
            name, kind, given = "probabilities", ranking.PROBABILITIES, probabilities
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
) -> tuple[dict[str, jax.Array], ranking.Ranking]:
    is_valid = ~jnp.isnan(scores) & ((labels == 0) | (labels == 1))
    if kind == ranking.PROBABILITIES:
        is_valid &= (scores >= 0) & (scores <= 1)
    sums = _sums(scores, labels == 1, weights, kind)
    sums["weight"] = jnp.where((is_valid | (weights == 0)).all(), sums["weight"], jnp.nan)
    return sums, ranking.rank(scores, labels == 1, jnp.where(is_valid, weights, 0), kind, bins)


def _sums(
    scores: jax.Array, is_positive: jax.Array, weights: jax.Array, kind: int
) -> dict[str, jax.Array]:
    if kind == ranking.LOGITS:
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
