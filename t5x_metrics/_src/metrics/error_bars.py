"""The standard error of a ratio of two sums, with the example as its unit, and its interval."""

from typing import Any, Self

import clu.values
import jax
import jax.numpy as jnp
import numpy as np

from t5x_metrics._src.base.trees import Values
from t5x_metrics._src.metrics.base import INTERVAL_ENDS, Metric
from t5x_metrics._src.metrics.inputs import as_labels, divide, library_for, weigh
from t5x_metrics._src.metrics.statistics import Average, Std
from t5x_metrics._src.metrics.trees import Beside

_TAIL = 0.025  # What a 95% interval leaves out on each side.
_ROUNDING = 1e-6  # Of float32 sums. Examples that are all alike may show that much spread.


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

    def reach(self, stderr: Any) -> np.ndarray:
        """How far Student's 95% interval goes each way, for so many examples."""
        import scipy.special

        return scipy.special.stdtrit(_on_host(self.examples) - 1, 1 - _TAIL) * _on_host(stderr)

    def positive_interval(self) -> tuple[np.ndarray, np.ndarray]:
        """Student's on the logarithm, for a ratio that cannot be negative. NaN without a spread."""
        value, reach = _on_host(self.mean.compute()), self.reach(self.compute())
        with np.errstate(all="ignore"):
            varies = (value > 0) & (reach > _ROUNDING * value)
            factor = np.exp(np.where(varies, reach / value, np.nan))
            return value / factor, value * factor

    def share_interval(self) -> tuple[np.ndarray, np.ndarray]:
        """Clopper and Pearson's, of as many coin flips as are as uncertain (Korn and Graubard).

        Near 0 or 1, few examples have the rarer outcome, and their spread shows little. So the
        flips move towards the worst case, in which each example is all right or all wrong.
        """
        import scipy.special

        share, count = _on_host(self.mean.compute()).clip(0, 1), _on_host(self.mean.count)
        squares, mean = _on_host(self.spread.count), _on_host(self.spread.mean)
        variance, stderr = _on_host(self.spread.compute()) ** 2, self.compute()
        with np.errstate(all="ignore"):
            worst = count**2 / squares
            reach = self.reach(stderr) / scipy.special.ndtri(1 - _TAIL)
            flips = np.fmax(np.fmin(share * (1 - share) / reach**2, count), worst)
            flips = np.where(np.isnan(reach), worst, flips)
            # In effect, how many examples hold the hits, and how many the misses.
            with_hits = worst * share**2 / (variance + mean**2)
            with_misses = worst * (1 - share) ** 2 / (variance + (1 - mean) ** 2)
            evidence = np.nan_to_num(np.minimum(with_hits, with_misses), posinf=0)
            flips *= (worst / flips) ** (1 / (1 + evidence))

        def lowest(cases: np.ndarray) -> np.ndarray:
            end = scipy.special.betaincinv(cases, flips - cases + 1, _TAIL)
            return np.where(cases == 0, 0, end)

        return lowest(share * flips), 1 - lowest((1 - share) * flips)


class ShareError(StandardError):
    """Of a share. Keyed as `x/stderr`, it also logs the interval of `x`."""

    def compute_value(self) -> clu.values.Value:
        return _with_ends(self.compute(), self.share_interval())


class LossError(StandardError):
    """Of a loss that cannot be negative. Keyed as `x/stderr`, it also logs the interval of `x`."""

    def compute_value(self) -> clu.values.Value:
        return _with_ends(self.compute(), self.positive_interval())


def _with_ends(stderr: Any, ends: tuple[np.ndarray, np.ndarray]) -> clu.values.Value:
    parts: Any = {"": stderr, **dict(zip(map(Beside, INTERVAL_ENDS), ends, strict=True))}
    return clu.values.Scalar(parts)


def _on_host(value: Any) -> np.ndarray:
    return np.asarray(value, np.float64)
