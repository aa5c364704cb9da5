"""Metrics of logits and labels."""

from typing import Any, ClassVar, Self

import clu.values
import jax
import jax.numpy as jnp

from t5x_metrics._src.base.dtypes import Values, as_float
from t5x_metrics._src.metrics.base import Metric, variant
from t5x_metrics._src.metrics.inputs import (
    as_labels,
    check_logits,
    count_into,
    divide,
    library_for,
    weigh,
)
from t5x_metrics._src.metrics.statistics import Average


class Accuracy(Average):
    """The share of labels that have the largest logit. A tie goes to the lower class.

    >>> float(Accuracy.from_model_output(logits=[[0, 1], [1, 0]], labels=[1, 1]).compute())
    0.5
    """

    @classmethod
    def from_model_output(  # type: ignore[override]
        cls,
        *,
        logits: Values,
        labels: Values,
        mask: Values | None = None,
        weights: Values | None = None,
        **_: Any,
    ) -> Self:
        return super().from_model_output(cls._hits(*check_logits(logits, labels)), mask, weights)

    @classmethod
    def _hits(cls, logits: jax.Array, labels: jax.Array) -> jax.Array:
        beaten = _ahead_of(labels, logits).any(axis=-1)  # On a CPU, `argmax` is five times slower.
        return ~beaten & ~jnp.isnan(_logit_of(labels, logits))


class TopKAccuracy(Accuracy):
    """The share of labels among the `k` largest logits. `k` is 5, or as given to `with_k`.

    >>> top2 = TopKAccuracy.with_k(2)
    >>> float(top2.from_model_output(logits=[[3, 2, 1], [3, 2, 1]], labels=[1, 2]).compute())
    0.5
    """

    k: ClassVar[int] = 5

    @classmethod
    def with_k(cls, k: int) -> type[Self]:
        """Returns the metric class for another `k`."""
        if k < 1:
            raise ValueError(f"`k` must be at least 1, not {k}.")
        return variant(cls, k=k)

    @classmethod
    def _hits(cls, logits: jax.Array, labels: jax.Array) -> jax.Array:
        ahead = _ahead_of(labels, logits).sum(axis=-1)
        return (ahead < cls.k) & ~jnp.isnan(_logit_of(labels, logits))


class Perplexity(Average):
    """`exp(total loss / total tokens)`, from per-token losses in nats or from logits and labels.

    >>> round(float(Perplexity.from_model_output(logits=[[0, 0, 0]], labels=[1]).compute()), 4)
    3.0
    """

    @classmethod
    def from_model_output(
        cls,
        values: Values | None = None,
        mask: Values | None = None,
        weights: Values | None = None,
        *,
        logits: Values | None = None,
        labels: Values | None = None,
        **_: Any,
    ) -> Self:
        if values is None:
            if logits is None or labels is None:
                raise ValueError("Perplexity needs per-token losses, or `logits` and `labels`.")
            logits, labels = check_logits(as_float(logits), labels)
            values = jax.nn.logsumexp(logits, axis=-1) - _logit_of(labels, logits)
        return super().from_model_output(values, mask, weights)

    def compute(self) -> jax.Array:
        return library_for(self.total).exp(super().compute())


class ConfusionMatrix(Metric):
    """Counts of each true class (row) and predicted class (column), and the scores they give.

    `compute` returns `accuracy`, `matthews`, and `precision`, `recall` and `f1` averaged over the
    classes that occur, all of which writers log. It also returns `matrix` and the vectors
    `class_precision`, `class_recall` and `class_f1`. A score with nothing to divide by is 0, as
    in scikit-learn. A NaN logit or a class out of range makes the results NaN.

    Logits give the number of classes. For integer `predictions`, use `with_classes`.

    >>> binary = ConfusionMatrix.with_classes(2)
    >>> scores = binary.from_model_output(predictions=[1, 1, 0], labels=[1, 0, 0]).compute()
    >>> scores["matrix"].tolist(), float(scores["recall"])
    ([[1.0, 1.0], [0.0, 1.0]], 0.75)
    """

    matrix: jax.Array
    num_classes: ClassVar[int | None] = None

    @classmethod
    def with_classes(cls, num_classes: int) -> type[Self]:
        """Returns the metric class for the classes `0 .. num_classes - 1`."""
        if num_classes < 1:
            raise ValueError(f"`num_classes` must be at least 1, not {num_classes}.")
        return variant(cls, num_classes=num_classes)

    @classmethod
    def empty(cls) -> Self:
        shape = (cls.num_classes, cls.num_classes) if cls.num_classes else ()
        return cls(jnp.zeros(shape, jnp.float32))

    @classmethod
    def from_model_output(
        cls,
        *,
        labels: Values,
        logits: Values | None = None,
        predictions: Values | None = None,
        mask: Values | None = None,
        weights: Values | None = None,
        **_: Any,
    ) -> Self:
        size = cls.num_classes
        if logits is not None:
            logits, labels = check_logits(logits, labels)
            predictions = jnp.where(jnp.isnan(logits).any(axis=-1), -1, logits.argmax(axis=-1))
            size = size or logits.shape[-1]
        if predictions is None or size is None:
            raise ValueError(
                "ConfusionMatrix needs `logits`, or `predictions` and the number of classes: "
                "`ConfusionMatrix.with_classes(n).from_model_output(predictions=..., labels=...)`."
            )
        labels, predictions = as_labels("labels", labels), as_labels("predictions", predictions)
        if labels.shape != predictions.shape:
            raise ValueError(
                f"`predictions` of shape {predictions.shape} do not fit `labels` of shape "
                f"{labels.shape}. Give one prediction per label."
            )
        lowest, highest = jnp.minimum(labels, predictions), jnp.maximum(labels, predictions)
        invalid = (lowest < 0) | (highest >= size)
        unmasked_invalid, kept = weigh(invalid, mask, weights)
        cells = jnp.where(invalid, 0, labels * size + predictions)
        matrix = count_into(size * size, cells, kept)
        return cls(jnp.where(unmasked_invalid.any(), jnp.nan, matrix.reshape(size, size)))

    def compute(self) -> dict[str, jax.Array]:
        matrix = library_for(self.matrix).atleast_2d(self.matrix)
        right, true, predicted = matrix.diagonal(), matrix.sum(axis=1), matrix.sum(axis=0)
        total = matrix.sum()
        by_class = {
            "precision": _ratio(right, predicted),
            "recall": _ratio(right, true),
            "f1": _ratio(2 * right, true + predicted),
        }
        occurring = (true + predicted != 0).sum()
        # Shares, because the fourth power of a count overflows float32.
        accuracy, true, predicted = (divide(x, total) for x in (right.sum(), true, predicted))
        spread = (true * (1 - true)).sum() * (predicted * (1 - predicted)).sum()
        return {
            "accuracy": accuracy,
            "matthews": _ratio(accuracy - (true * predicted).sum(), spread**0.5),
            **{name: divide(scores.sum(), occurring) for name, scores in by_class.items()},
            **{f"class_{name}": scores for name, scores in by_class.items()},
            "matrix": matrix,
        }

    def compute_value(self) -> clu.values.Value:
        scalars: Any = {name: value for name, value in self.compute().items() if not value.ndim}
        return clu.values.Scalar(scalars)


def _ahead_of(labels: jax.Array, logits: jax.Array) -> jax.Array:
    """Marks the other classes that beat the label. A NaN on either side does."""
    logits = as_float(logits)
    own = _logit_of(labels, logits)[..., None]
    classes = jax.lax.broadcasted_iota(jnp.int32, logits.shape, labels.ndim)
    # XLA may compute a logit twice and round it differently, so none is compared with itself.
    lower, higher = classes < labels[..., None], classes > labels[..., None]
    return (lower & ~(logits < own)) | (higher & ~(logits <= own))


def _logit_of(labels: jax.Array, logits: jax.Array) -> jax.Array:
    """Each label's own logit, or NaN for a label that is no class."""
    own = jnp.take_along_axis(logits, labels[..., None], axis=-1, mode="clip")[..., 0]
    return jnp.where((labels >= 0) & (labels < logits.shape[-1]), as_float(own), jnp.nan)


def _ratio(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    return library_for(numerator).where(denominator == 0, 0, divide(numerator, denominator))
