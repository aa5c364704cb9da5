"""The standard error of a ratio of two sums, with the example as its unit."""

from typing import Self

import jax
import jax.numpy as jnp

from t5x_metrics._src.base.dtypes import Values
from t5x_metrics._src.metrics.base import Metric
from t5x_metrics._src.metrics.inputs import as_labels, divide, library_for, weigh
from t5x_metrics._src.metrics.statistics import Average, Std


class StandardError(Metric):
    """Of `R = sum(t) / sum(c)`, where each of `n` examples has a total `t` and a count `c`.

    That is `sqrt(n / (n - 1) * sum((t - R * c)^2)) / sum(c)`, or NaN of fewer than two examples.

    Attributes:
      mean: both sums.
      spread: of each `t / c`, weighted by `c^2`. Raw squares would cancel under a large mean.
      uncounted: the sum of `t^2` where `c` is zero.
      examples: how many have a total or a count.
    """

    mean: Average
    spread: Std
    uncounted: jax.Array
    examples: jax.Array

    @classmethod
    def empty(cls) -> Self:
        return super().empty().replace(mean=Average.empty(), spread=Std.empty())

    @classmethod
    def of_examples(cls, totals: jax.Array, counts: jax.Array) -> Self:
        has_count = counts != 0
        ratios = totals / jnp.where(has_count, counts, 1)
        return cls(
            mean=Average(totals.sum(), counts.sum()),
            spread=Std.from_model_output(ratios, weights=counts**2),
            uncounted=jnp.where(has_count, 0, totals**2).sum(),
            examples=(has_count | (totals != 0)).sum(dtype=totals.dtype),
        )

    @classmethod
    def of_tokens(cls, values: Values, weights: Values, segment_ids: Values | None) -> Self:
        """Of the weighted mean of `[B, T]` values. Each row numbers its segments from 1."""
        values, weights = weigh(values, weights=weights)
        if segment_ids is None:
            return cls.of_examples((values * weights).sum(axis=1), weights.sum(axis=1))
        places = as_labels("segment_ids", segment_ids) - 1
        # Row by row, so that no token has to leave its device.
        add_up = jax.vmap(lambda row, ids: jax.ops.segment_sum(row, ids, len(row)))
        return cls.of_examples(add_up(values * weights, places), add_up(weights, places))

    def merge(self, other: Self) -> Self:
        summed = Metric.merge(self.replace(spread=None), other.replace(spread=None))
        return summed.replace(spread=self.spread.merge(other.spread))

    def compute(self) -> jax.Array:
        spread = self.spread
        gap = spread.mean - self.mean.compute() + spread.residuals[..., 1]
        squares = spread.count * (spread.compute() ** 2 + gap**2) + self.uncounted
        degrees = library_for(self.examples).where(self.examples > 1, self.examples - 1, jnp.nan)
        return divide(divide(squares * self.examples, degrees) ** 0.5, abs(self.mean.count))
