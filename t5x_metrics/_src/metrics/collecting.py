"""CLU's `CollectingMetric`, whose state grows with the data and so merges on the host."""

from collections.abc import Mapping, Sequence
from typing import Any

import clu.metrics
import jax

from t5x_metrics._src.base.trees import by_name
from t5x_metrics._src.metrics.clu_internals import metrics_of
from t5x_metrics._src.metrics.trees import (
    Summary,
    flatten_values,
    is_metric_obj,
    is_metric_or_collection,
)

Collecting = dict[str, clu.metrics.CollectingMetric]  # By tag.


def split_collecting(metrics: Mapping[str, Any]) -> tuple[dict[str, Any], Collecting]:
    """Returns the metrics with `None` in place of those that collect, and those."""
    plain = jax.tree.map(
        lambda node: metrics_of(node) if isinstance(node, clu.metrics.Collection) else node,
        dict(metrics),
        is_leaf=is_metric_or_collection,
    )
    found = by_name(plain, is_leaf=is_metric_obj)
    rest = jax.tree.map(lambda m: None if _collects(m) else m, plain, is_leaf=is_metric_obj)
    return rest, {tag: metric for tag, metric in found.items() if _collects(metric)}


def _collects(metric: Any) -> bool:
    """One that is no pytree is left to the Accumulator, which says how to make it one."""
    is_collecting = isinstance(metric, clu.metrics.CollectingMetric)
    return is_collecting and not jax.tree_util.all_leaves([metric])


def require_compute(collecting: Collecting) -> None:
    base = clu.metrics.CollectingMetric
    for tag, metric in collecting.items():
        cls = type(metric)
        if cls.compute is base.compute and cls.compute_value is base.compute_value:
            raise ValueError(
                f"Metric {tag!r} collects values, but computes nothing to log from them. Subclass "
                "it with a `compute` that returns a number, or a dict of them."
            )


def compute_collected(batches: Sequence[Collecting]) -> Summary:
    """Merges the metrics of all batches in their order, and returns their values."""
    merged = {tag: _merge_all([batch[tag] for batch in batches]) for tag in batches[0]}
    return flatten_values({tag: metric.compute_value() for tag, metric in merged.items()})


def _merge_all(metrics: Sequence[Any]) -> Any:
    """By halves: CLU's `merge` visits every array so far, so one by one would be quadratic."""
    if len(metrics) == 1:
        return metrics[0]
    middle = len(metrics) // 2
    return _merge_all(metrics[:middle]).merge(_merge_all(metrics[middle:]))
