"""Errors and correlation of predicted numbers."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp

from t5x_metrics._src.base.dtypes import Values
from t5x_metrics._src.metrics.base import Metric
from t5x_metrics._src.metrics.inputs import divide, library_for, one_per_label, weigh
from t5x_metrics._src.metrics.statistics import Max, Min, Std
from t5x_metrics._src.metrics.wide import add_compensated

_BETTER = {"mse": "lower", "rmse": "lower", "mae": "lower", "r2": "higher", "pearson": "higher"}


class _Spread(Metric):
    """Of the labels, or of the predictions."""

    std: Std
    lowest: Min
    highest: Max

    @classmethod
    def empty(cls) -> Self:
        return cls(Std.empty(), Min.empty(), Max.empty())

    @classmethod
    def of(cls, values: jax.Array, weights: jax.Array) -> Self:
        return cls(*[part.from_model_output(values, weights=weights) for part in (Std, Min, Max)])

    def merge(self, other: Self) -> Self:
        lowest, highest = self.lowest.merge(other.lowest), self.highest.merge(other.highest)
        return type(self)(self.std.merge(other.std), lowest, highest)

    def centred(self, values: jax.Array) -> jax.Array:
        return values - self.std.mean - self.std.residuals[..., 1]

    def gap_to(self, other: Self) -> jax.Array:
        """Between the means, to more digits than either has alone."""
        return self.centred(other.std.mean) + other.std.residuals[..., 1]

    def compute(self) -> jax.Array:
        """The standard deviation, or NaN of a constant, for which rounding would give noise."""
        varies = self.lowest.value < self.highest.value
        return library_for(self.std.mean).where(varies, self.std.compute(), jnp.nan)


class Regression(Metric):
    """`mse`, `rmse`, `mae`, `r2` and `pearson` of `predictions` against `labels`, all axes pooled.

    The state is centred and compensated, so neither a large mean nor a long run costs precision.
    `r2` is NaN if the labels are constant, and `pearson` if either side is.

    >>> scores = Regression.from_model_output(predictions=[1, 2, 4], labels=[1, 2, 3]).compute()
    >>> round(float(scores["r2"]), 4), round(float(scores["pearson"]), 4)
    (0.5, 0.982)
    """

    _count: jax.Array
    _squared_errors: jax.Array
    _absolute_errors: jax.Array
    _products: jax.Array  # Of both sides' deviations from their means.
    _residual: jax.Array  # What rounding took from `_products`.
    _predictions: _Spread
    _labels: _Spread
    better: ClassVar[Any] = {
        prefix + name: better for prefix in ("", "output_") for name, better in _BETTER.items()
    }
    _foreign_settings: ClassVar[Mapping[str, str]] = {
        **dict.fromkeys(
            ["multioutput", "num_outputs"],
            "It pools all values. For a result for each output, use `jax.vmap` over that axis.",
        ),
        "squared": "It returns both `mse` and `rmse`.",
    }

    @classmethod
    def empty(cls) -> Self:
        return super().empty().replace(_predictions=_Spread.empty(), _labels=_Spread.empty())

    @classmethod
    def from_model_output(
        cls,
        *,
        predictions: Values,
        labels: Values,
        mask: Values | None = None,
        weights: Values | None = None,
        **others: Any,
    ) -> Self:
        weights = cls._weights_meant(mask, weights, others)
        predictions, labels = one_per_label("predictions", predictions, labels)
        predictions, kept = weigh(predictions, mask, weights)
        labels = weigh(labels, weights=kept)[0].astype(predictions.dtype)
        errors = predictions - labels
        of_predictions, of_labels = _Spread.of(predictions, kept), _Spread.of(labels, kept)
        products = (kept * of_predictions.centred(predictions) * of_labels.centred(labels)).sum()
        return cls(
            _count=kept.sum(),
            _squared_errors=(kept * errors**2).sum(),
            _absolute_errors=(kept * jnp.abs(errors)).sum(),
            _products=products,
            _residual=jnp.zeros_like(products),
            _predictions=of_predictions,
            _labels=of_labels,
        )

    def merge(self, other: Self) -> Self:
        nested = {"_predictions": None, "_labels": None}
        summed = Metric.merge(self.replace(**nested), other.replace(**nested))
        # Chan's formula: the two sides' means differ, which adds to the products.
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            share = other._count / jnp.where(summed._count == 0, 1, summed._count)
            between = self._count * share * self._labels.gap_to(other._labels)
            between *= self._predictions.gap_to(other._predictions)
            products, residual = add_compensated(self._products, summed._residual, other._products)
            products, residual = add_compensated(products, residual, between)
        return summed.replace(
            _products=products,
            _residual=residual,
            _predictions=self._predictions.merge(other._predictions),
            _labels=self._labels.merge(other._labels),
        )

    def compute(self) -> dict[str, jax.Array]:
        mse = divide(self._squared_errors, self._count)
        covariance = divide(self._products + self._residual, self._count)
        label_std = self._labels.compute()
        return {
            "mse": mse,
            "rmse": mse**0.5,
            "mae": divide(self._absolute_errors, self._count),
            "r2": 1 - divide(mse, label_std**2),
            "pearson": divide(covariance, label_std * self._predictions.compute()).clip(-1, 1),
        }
