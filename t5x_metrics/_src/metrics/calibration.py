"""Whether a classifier is right as often as it is confident."""

import functools
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import clu.values
import jax
import jax.numpy as jnp

from t5x_metrics._src.base.arguments import require_count
from t5x_metrics._src.base.trees import Values, as_float
from t5x_metrics._src.metrics.base import Metric, variant
from t5x_metrics._src.metrics.inputs import check_logits, count_into, divide, for_writers, weigh


class Calibration(Metric):
    """The expected calibration error of the likeliest class, and the reliability curve.

    Confidences fall into 15 bins of equal width, each with its upper edge. `compute` returns
    `ece`, the weighted mean of `|accuracy - confidence|` over the bins, and the vectors
    `bin_confidence`, `bin_accuracy` and `bin_share`. A NaN logit or a label that is no class
    makes the results NaN, but a label of -100 is left out.

    >>> metric = Calibration.from_model_output(logits=jnp.log(jnp.array([[1, 3]])), labels=[1])
    >>> round(float(metric.compute()["ece"]), 4)
    0.25
    """

    _count: jax.Array
    _weights: jax.Array  # `[bins]`, as are the two below.
    _confidences: jax.Array
    _hits: jax.Array
    better: ClassVar[Any] = {"ece": "lower"}
    num_bins: ClassVar[int] = 15
    log_curve: ClassVar[bool] = False
    _foreign_settings: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(["bins", "n_bins", "num_bins"], "Use `Calibration.with_bins(n)`."),
        **dict.fromkeys(["norm", "strategy"], "It takes absolute gaps, in bins of equal width."),
        "from_logits": "It always takes logits. Of probabilities, pass their log.",
        "temperature": "Divide the logits by it.",
    }

    @classmethod
    def with_bins(cls, num_bins: int = 15, *, log_curve: bool = False) -> type[Self]:
        """Returns the metric class for other bins. With `log_curve`, writers log each bin too."""
        require_count("num_bins", num_bins)
        return variant(cls, num_bins=int(num_bins), log_curve=log_curve)

    @classmethod
    def empty(cls) -> Self:
        return cls(jnp.float32(0), *jnp.zeros((3, cls.num_bins), jnp.float32))

    @classmethod
    def from_model_output(
        cls,
        *,
        logits: Values,
        labels: Values,
        mask: Values | None = None,
        weights: Values | None = None,
        **others: Any,
    ) -> Self:
        logits, labels = check_logits(as_float(logits), labels)
        weights = cls._weights_of_labels(labels, mask, weights, others)
        return cls(*_count_by_confidence(logits, labels, weights, cls.num_bins))

    def compute(self) -> dict[str, jax.Array]:
        return {
            "ece": divide(abs(self._hits - self._confidences).sum(axis=-1), self._count),
            "bin_confidence": divide(self._confidences, self._weights),
            "bin_accuracy": divide(self._hits, self._weights),
            "bin_share": divide(self._weights, self._count[..., None]),
        }

    def compute_value(self) -> clu.values.Value:
        digits = len(str(self.num_bins)) + 1
        edges = [f"{(index + 1) / self.num_bins:.{digits}f}" for index in range(self.num_bins)]
        return for_writers(self.compute(), "bin_", edges if self.log_curve else ())


@functools.partial(jax.jit, static_argnames="bins")
def _count_by_confidence(
    logits: jax.Array, labels: jax.Array, weights: jax.Array, bins: int
) -> tuple[jax.Array, ...]:
    largest = logits.max(axis=-1, keepdims=True)
    # Compared, so that an infinite logit is a certainty and no NaN.
    confidence = 1 / jnp.exp(jnp.where(logits >= largest, 0, logits - largest)).sum(axis=-1)
    is_class = (labels >= 0) & (labels < logits.shape[-1])
    confidence, weights = weigh(jnp.where(is_class, confidence, jnp.nan), weights=weights)
    weights = jnp.where(jnp.isnan(confidence), jnp.nan, weights)
    is_hit = logits.argmax(axis=-1).astype(jnp.int32) == labels
    index = (jnp.ceil(confidence * bins).astype(jnp.int32) - 1).clip(0, bins - 1)
    amounts = weights, weights * confidence, jnp.where(is_hit, weights, 0)
    # One by one, since `by_group` could not split a stack of them in one pass.
    return weights.sum(), *[count_into(bins, index, amount) for amount in amounts]
