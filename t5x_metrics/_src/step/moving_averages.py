"""Carries a model's moving averages from one logging window to the next."""

from collections.abc import Callable, Sequence

import jax
import numpy as np

from t5x_metrics._src.base.trees import PyTree, by_name
from t5x_metrics._src.metrics.accumulator import Accumulator
from t5x_metrics._src.metrics.moving_average import is_moving_average
from t5x_metrics._src.metrics.trees import Summary, is_metric_obj
from t5x_metrics._src.sharding.placement import put


class MovingAverages:
    """Merges them over all closed windows, so that they do not depend on the logging period.

    For a model that has none, it keeps nothing and does no work.
    """

    def __init__(self, metrics: PyTree, sharding: jax.sharding.Sharding) -> None:
        named = by_name(metrics, is_leaf=is_metric_obj)
        moving = {name: metric for name, metric in named.items() if _has_one(metric)}
        self._sharding = sharding
        self._closed: Accumulator | None = None
        if moving:
            shapes = jax.eval_shape(lambda: Accumulator.create(moving))
            self._closed = jax.tree.map(lambda x: put(np.zeros(x.shape, x.dtype), sharding), shapes)

    def add(self, window: Accumulator) -> Callable[[], Summary]:
        """Takes a window that was closed. Only the function that it returns waits for it."""
        if self._closed is None:
            return dict
        self._closed = _merge_shared_metrics(self._closed, window)
        return self._closed.compute_values

    def get_state(self) -> list[np.ndarray]:
        return jax.device_get(jax.tree.leaves(self._closed))

    def set_state(self, buffers: Sequence[np.ndarray]) -> None:
        if self._closed is not None and buffers:
            placed = [put(buffer, self._sharding) for buffer in buffers]
            self._closed = jax.tree.unflatten(jax.tree.structure(self._closed), placed)


def _has_one(metric: PyTree) -> bool:
    """It may be inside another, as with `by_group`."""
    return any(map(is_moving_average, jax.tree.leaves(metric, is_leaf=is_moving_average)))


@jax.jit
def _merge_shared_metrics(closed: Accumulator, window: Accumulator) -> Accumulator:
    state = window.get_state()
    return closed.merge(closed.set_state({name: state[name] for name in closed.get_state()}))
