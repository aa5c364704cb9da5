"""Statistics of each parameter, its gradient and its update."""

from typing import Protocol

import jax
import jax.numpy as jnp

from t5x_metrics._src.base.trees import PyTree, by_name, widen_half
from t5x_metrics._src.metrics.sums import AveragePerStep
from t5x_metrics._src.metrics.trees import MetricsMap
from t5x_metrics._src.step.state import TrainState


class WeightMetrics(Protocol):
    """Measures a step's gradient and update, inside the compiled step."""

    def compute_metrics(self, gradients: PyTree, old: TrainState, new: TrainState, /) -> MetricsMap:
        """Returns metrics by tag, given the states before and after the update."""


class WeightMetricsComputer:
    """Logs statistics of every parameter under T5X's tags, averaged over the window's steps.

    The tags are `weight_gradient_norm` and, per parameter, `weight_rms`, `weight_max`,
    `weight_gradient_rms`, `weight_update_rms` and `weight_update_divided_by_weight_rms`, where a
    weight of zero contributes zero. Gradients are measured before clipping.

    >>> old, new = TrainState(0, {"w": jnp.zeros(2)}), TrainState(1, {"w": jnp.full(2, 3.0)})
    >>> metrics = WeightMetricsComputer().compute_metrics({"w": jnp.ones(2)}, old, new)
    >>> float(metrics["weight_update_rms/w"].compute())
    3.0
    """

    def compute_metrics(
        self, gradients: PyTree, old_train_state: TrainState, new_train_state: TrainState
    ) -> MetricsMap:
        """Returns one step's statistics. It runs inside the compiled step."""
        old_params = by_name(widen_half(old_train_state.params))
        new_params = by_name(widen_half(new_train_state.params))
        gradients = by_name(widen_half(gradients))
        # XLA would store a whole array for a term that two computations share, such as the
        # optimiser's squared gradient. Computing it again behind a barrier is cheaper.
        barrier = jax.lax.optimization_barrier
        squares = {name: jnp.square(barrier(g)).sum() for name, g in gradients.items()}
        values = {"weight_gradient_norm": jnp.sqrt(sum(squares.values()))}
        for name, new in new_params.items():
            if not new.size:  # It has no mean and no maximum.
                continue
            old = old_params[name]
            relative = jnp.where(old == 0, 0, (barrier(new) - old) / jnp.where(old == 0, 1, old))
            values |= {
                f"weight_rms/{name}": _rms(new),
                f"weight_max/{name}": jnp.abs(new).max(),
                f"weight_gradient_rms/{name}": jnp.sqrt(squares[name] / float(new.size)),
                f"weight_update_rms/{name}": _rms(new - old),
                # Limited, so that the square for a weight next to zero stays finite.
                f"weight_update_divided_by_weight_rms/{name}": _rms(relative.clip(-1e12, 1e12)),
            }
        return {tag: AveragePerStep(total=value) for tag, value in values.items()}


def _rms(array: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.square(array).mean())
