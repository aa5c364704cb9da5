"""The train state."""

from collections.abc import Mapping
from typing import Self

import flax.struct
import jax

from t5x_metrics._src.base.trees import PyTree, by_name, filled_from, key_name
from t5x_metrics._src.runs.optimizer_weights import optimizer_weights
from t5x_metrics._src.step.averaging import WeightAverage


class TrainState(flax.struct.PyTreeNode):
    """What a training step reads and writes. `step` counts the steps taken.

    A trained parameter is at least float32, or small updates would round away. `model_dtypes` names
    those that the model made narrower, and it gets them in those types.

    >>> TrainState(step=0, params={"w": jax.numpy.ones(2)}).params["w"].shape
    (2,)
    """

    step: jax.Array
    params: PyTree
    opt_state: PyTree = None
    flax_mutables: Mapping[str, PyTree] = flax.struct.field(default_factory=dict)
    _skipped_in_a_row: jax.Array | int = 0  # Stored checkpoints have this name.
    ema: WeightAverage | None = None
    model_dtypes: tuple[tuple[str, str], ...] = flax.struct.field(default=(), pytree_node=False)

    def averaged(self) -> Self:
        """Returns the state with the weights that evaluation and export use as `params`.

        Those are the average that `ema_decay` or a schedule-free optimiser keeps, if there is one.
        """
        meant = self.with_optimizers_weights()
        if self.ema is not None:
            means = filled_from(self.params, self.ema.params)
            params = jax.tree.map(lambda mean, x: mean.astype(x.dtype), means, self.params)
            meant = meant.replace(params=params)
        return meant.in_model_dtypes()

    def with_optimizers_weights(self) -> Self:
        """Returns the state with the weights that its optimiser means to be used as `params`."""
        weights = optimizer_weights(by_name({"params": self.params, "opt_state": self.opt_state}))
        if not weights:
            return self
        # Not at the top: `eval` needs no optax.
        from t5x_metrics._src.step.optax_state import without_interpolation

        params = jax.tree.map_with_path(
            lambda path, x: weights.get(f"params/{key_name(path)}", x), self.params
        )
        return self.replace(params=params, opt_state=without_interpolation(self.opt_state))

    def in_model_dtypes(self) -> Self:
        """Returns the state with `params` in the types that the model gave them."""
        if not (dtypes := dict(self.model_dtypes)):
            return self
        params = jax.tree.map_with_path(
            lambda path, x: x.astype(dtypes.get(key_name(path), x.dtype)), self.params
        )
        return self.replace(params=params)

    @property
    def skipped_in_a_row(self) -> jax.Array | int:
        """How many of the latest steps `NonFiniteGuard` has skipped."""
        return self._skipped_in_a_row
