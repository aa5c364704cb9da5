"""Standard errors and 95% intervals of means and ratios, with the example as the unit.

`StandardError` is that of any two sums. `with_error` adds it to a metric whose state they are.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Self

import clu.metrics
import clu.values
import jax
import jax.numpy as jnp
import numpy as np

from t5x_metrics._src.base.trees import Values, as_float, by_name
from t5x_metrics._src.metrics import splitting
from t5x_metrics._src.metrics.base import (
    INTERVAL_ENDS,
    Direction,
    Metric,
    direction_of,
    variant,
    wants,
)
from t5x_metrics._src.metrics.classification import Accuracy, BitsPerByte, Perplexity
from t5x_metrics._src.metrics.inputs import as_labels, as_result, divide, library_for, weigh, whole
from t5x_metrics._src.metrics.merge_analysis import only_adds
from t5x_metrics._src.metrics.statistics import Average, Std
from t5x_metrics._src.metrics.trees import Beside, is_step_metric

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


# Outside compiled code, each of its many small operations would be compiled alone.
_error_of_examples = jax.jit(StandardError.of_examples)


class WithError(Metric):
    """A metric whose state is two sums, and the error of their ratio. Made by `with_error`."""

    metric: Any
    error: StandardError
    metric_cls: ClassVar[Any]
    mask_argument: ClassVar[str]
    _forwarded = ("mask", "weights", "segment_ids", "num_bytes")

    @classmethod
    def better(cls, part: str) -> Direction | None:
        return None if part.partition("/")[0] == "stderr" else direction_of(cls.metric_cls)

    @classmethod
    def _wants(cls, keyword: str) -> bool:
        return super()._wants(keyword) or wants(cls.metric_cls, keyword)

    @classmethod
    def empty(cls) -> Self:
        return cls(cls.metric_cls.empty(), StandardError.empty())

    @classmethod
    def from_model_output(
        cls, *args: Any, segment_ids: Values | None = None, **outputs: Any
    ) -> Self:
        name = cls.metric_cls.__name__
        if segment_ids is None:
            ids = jnp.arange(_rows(cls.mask_argument, args, outputs), dtype=jnp.int32)
        else:
            ids = _number_examples(as_labels("segment_ids", segment_ids))
        measure = splitting.measuring_members(
            cls.metric_cls, cls.mask_argument, args, outputs, "segment_ids"
        )
        metric = measure(ids >= 0)
        if splitting.ignores_members(measure, ids):
            raise ValueError(
                f"{name} ignores `{cls.mask_argument}` here, so its examples cannot be told apart. "
                "Give it per-example values, and name the argument by which it leaves values out "
                "in `with_error(..., mask_argument=...)`."
            )
        examples = splitting.in_one_pass(measure, ids, ids.size)
        if examples is None and segment_ids is not None and ids.size > 1:
            raise ValueError(
                f"{name} joins the values of a row otherwise than by summing them, so it cannot "
                "be split by `segment_ids`. Give each of its inputs per token, or leave rows "
                "unpacked."
            )
        if examples is None:
            examples = splitting.one_by_one(measure, ids, ids.size)
        sums = by_name(examples)
        total, count = (as_float(sums[field]) for field in _total_and_count(examples))
        return cls(metric, _error_of_examples(total, count.astype(total.dtype)))

    def merge(self, other: Self) -> Self:
        if self.metric_cls.compute is not other.metric_cls.compute:
            raise ValueError(f"Cannot merge {type(self).__name__} with {type(other).__name__}.")
        return self.replace(
            metric=self.metric.merge(other.metric), error=self.error.merge(other.error)
        )

    def compute(self) -> dict[str, jax.Array]:  # type: ignore[override]
        stderr = self.error.compute()
        if self.metric_cls.compute is not Average.compute:  # The delta method.
            total, count = map(as_result, (self.error.mean.total, self.error.mean.count))
            value_of = functools.partial(_value_of_sums, self.metric, count=count)
            _, slope = jax.jvp(value_of, (total,), (count,))
            stderr = abs(slope) * stderr
        return {"value": self.metric.compute(), "stderr": stderr}

    def interval(self) -> tuple[np.ndarray, np.ndarray]:
        """The ends of the 95% interval, inside the values that the metric can have. On the host."""
        compute = self.metric_cls.compute
        if self._is_share():
            return self.error.share_interval()
        if compute is Perplexity.compute:
            low, high = self.error.positive_interval()
            with np.errstate(over="ignore"):
                return np.exp(low), np.exp(high)
        if compute is Average.compute and issubclass(self.metric_cls, BitsPerByte):
            return self.error.positive_interval()
        results = self.compute()
        value, reach = np.asarray(results["value"]), self.error.reach(results["stderr"])
        return value - reach, value + reach

    def _is_share(self) -> bool:
        cls = self.metric_cls
        is_mean = cls.compute in (Average.compute, clu.metrics.Average.compute)
        return is_mean and issubclass(cls, Accuracy | clu.metrics.Accuracy)

    def compute_value(self) -> clu.values.Value:
        results = self.compute()
        parts: Any = {"": results["value"], "stderr": results["stderr"]}
        # The logs' readers take the value plus or minus its error, unless they are given the ends.
        if self._is_share() or issubclass(self.metric_cls, Perplexity | BitsPerByte):
            parts.update(zip(INTERVAL_ENDS, self.interval(), strict=True))
        return clu.values.Scalar(parts)


def _rows(mask_argument: str, args: Sequence[Any], outputs: Mapping[str, Any]) -> int:
    """A Collection passes unrelated outputs too, so the usual names come first."""
    usual: list[Any] = [outputs.get(name) for name in (mask_argument, "values", "labels")]
    for candidate in (*args, *usual, *outputs.values()):
        if shape := np.shape(candidate):
            return int(shape[0])
    raise ValueError("A standard error needs each example's values, not their mean or sum.")


def _number_examples(segment_ids: jax.Array) -> jax.Array:
    """Gives each row's segments numbers of their own below the array's size, and padding -1."""
    if not segment_ids.ndim:
        raise ValueError("`segment_ids` must give the example of each value, not one number.")
    rows = whole(segment_ids).reshape(-1, segment_ids.shape[-1])
    ranks = jax.vmap(lambda row: jnp.searchsorted(jnp.sort(row), row))(rows)
    starts = rows.shape[1] * jnp.arange(len(rows), dtype=ranks.dtype)
    return jnp.where(rows > 0, starts[:, None] + ranks, -1).reshape(segment_ids.shape)


def _total_and_count(metric: Any) -> list[str]:
    """The names of its two sums. The error is the same whichever divides the other."""
    return sorted(by_name(metric), key=lambda name: name == "count")


def _value_of_sums(like: Any, total: Any, count: Any) -> Any:
    sums = dict(zip(_total_and_count(like), (total, count), strict=True))
    leaves = [sums[name] for name in by_name(like)]
    return jax.tree.unflatten(jax.tree.structure(like), leaves).compute()


def _is_ratio(metric_cls: type[clu.metrics.Metric]) -> bool:
    # It needs real numbers, even inside `jit` or `shard_map`.
    no_mesh = jax.sharding.AbstractMesh((), ())
    with jax.ensure_compile_time_eval(), jax.sharding.use_abstract_mesh(no_mesh):
        empty = metric_cls.empty()
        shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(empty)]
        if shapes != [(), ()] or is_step_metric(empty) or not only_adds(empty):
            return False
        once, twice = (_value_of_sums(empty, jnp.float32(n), jnp.float32(4 * n)) for n in (1, 2))
        return jnp.isscalar(once) and bool(np.isclose(once, twice))


def with_error(
    metric_cls: type[clu.metrics.Metric], *, mask_argument: str = "mask"
) -> type[WithError]:
    """Returns a metric class that computes `{"value", "stderr"}`, logged as `tag` and `tag/stderr`.

    The unit is the example, since the tokens of one are correlated. An example is a row, or, if
    `from_model_output` is given `segment_ids`, each positive id of a row; 0 marks padding.
    The error is NaN of fewer than two examples. The metric's `interval()` gives the ends of the
    95% interval, which the accuracies, `Perplexity` and `BitsPerByte` log too.

    Args:
      metric_cls: a mean or ratio, or a function of one: any CLU metric whose state is two sums,
        such as `Average`, `Accuracy` or `Perplexity`.
      mask_argument: the keyword by which it leaves values out; `sample_weights` for metrax.

    >>> from t5x_metrics import Average
    >>> metric = with_error(Average).from_model_output([[1, 1], [3, 3]])
    >>> {name: float(value) for name, value in metric.compute().items()}
    {'value': 2.0, 'stderr': 1.0}
    """
    is_metric = isinstance(metric_cls, type) and issubclass(metric_cls, clu.metrics.Metric)
    if not is_metric or not _is_ratio(metric_cls):
        raise ValueError(
            "`with_error` takes the class of a mean or ratio, whose state is two sums, such as "
            f"Average, Accuracy or Perplexity. {getattr(metric_cls, '__name__', metric_cls)} is "
            "none. For groups, write `by_group(with_error(...), names)`."
        )
    return variant(WithError, metric_cls=metric_cls, mask_argument=mask_argument)
