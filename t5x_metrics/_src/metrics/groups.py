"""Splits any metric by group, inside compiled code."""

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import clu.metrics
import clu.values
import jax
import jax.numpy as jnp

from t5x_metrics._src.base.dtypes import Values, as_array
from t5x_metrics._src.metrics.base import Metric, variant
from t5x_metrics._src.metrics.clu_internals import merge_parts
from t5x_metrics._src.metrics.inputs import as_labels, line_up


class Grouped(Metric):
    """One metric per group, stacked along the first axis of `metrics`. Made by `by_group`."""

    metrics: Any
    metric_cls: ClassVar[Any]
    names: ClassVar[tuple[str, ...]]
    mask_argument: ClassVar[str]
    _forwarded = ("mask", "weights", "groups")

    @classmethod
    def empty(cls) -> Self:
        return cls(jax.vmap(cls.metric_cls.empty, axis_size=len(cls.names))())

    @classmethod
    def from_model_output(cls, *args: Any, groups: Values, **outputs: Any) -> Self:
        ids = as_labels("groups", groups)
        mask = outputs.pop(cls.mask_argument, None)
        mask = jnp.ones_like(ids, bool) if mask is None else as_array(mask)
        shape = max(ids, mask, key=lambda array: (array.ndim, array.size)).shape
        ids = line_up("groups", ids, shape)
        mask = line_up(cls.mask_argument, mask, shape)

        def of_group(index: jax.Array) -> Any:
            members = jnp.where(ids == index, mask, jnp.zeros_like(mask))
            return cls.metric_cls.from_model_output(
                *args, **outputs, **{cls.mask_argument: members}
            )

        indices = jnp.arange(len(cls.names), dtype=jnp.int32)
        grouped = cls(jax.vmap(of_group)(indices))
        try:
            jax.eval_shape(jax.vmap(of_group, out_axes=None), indices)
        except ValueError:  # The state differs between groups, as it should.
            return grouped
        raise ValueError(
            f"{cls.metric_cls.__name__} ignores `{cls.mask_argument}` here, so every group would "
            "get the same value. Give it per-example values, and name the argument by which it "
            "leaves values out in `by_group(..., mask_argument=...)`."
        )

    def merge(self, other: Self) -> Self:
        if self.names != other.names:
            raise ValueError(f"Cannot merge the groups {self.names} with {other.names}.")
        return type(self)(jax.vmap(lambda a, b: a.merge(b))(self.metrics, other.metrics))

    def _reduce_merge(self, other: Self) -> Self:
        return type(self)(jax.vmap(merge_parts)(self.metrics, other.metrics))

    def _by_name(self) -> dict[str, Any]:
        # Steps and durations that were set from outside are scalars, shared by all groups.
        return {
            name: jax.tree.map(lambda x, i=i: x[i] if jnp.ndim(x) else x, self.metrics)
            for i, name in enumerate(self.names)
        }

    def compute(self) -> dict[str, Any]:
        return {name: metric.compute() for name, metric in self._by_name().items()}

    def compute_value(self) -> clu.values.Value:
        parts: Any = {name: metric.compute_value() for name, metric in self._by_name().items()}
        return clu.values.Scalar(parts)


def by_group(
    metric_cls: type[clu.metrics.Metric], names: Sequence[str], *, mask_argument: str = "mask"
) -> type[Grouped]:
    """Returns a metric class that keeps one `metric_cls` for each of `names`.

    Its `from_model_output` also takes `groups`: indices into `names` that line up with the
    values as a mask does, so one packed row may hold several groups. Any other index, such as
    -1, belongs to no group. `compute` returns a dict by name.

    Args:
      metric_cls: any CLU metric class that compiles and can leave values out.
      names: the groups.
      mask_argument: the keyword by which it leaves values out; `sample_weights` for metrax.

    >>> from t5x_metrics import Average
    >>> metric = by_group(Average, ["en", "de"]).from_model_output([1, 3, 10], groups=[0, 0, 1])
    >>> {name: float(value) for name, value in metric.compute().items()}
    {'en': 2.0, 'de': 10.0}
    """
    if isinstance(names, str) or not len(names) or len(set(names)) != len(names):
        raise ValueError(f"`names` must list each group once, not {names!r}.")
    names = tuple(map(str, names))
    return variant(Grouped, metric_cls=metric_cls, names=names, mask_argument=mask_argument)
