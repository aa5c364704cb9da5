"""The train state."""

from collections.abc import Mapping
from typing import Self

import flax.struct
import jax

from t5x_metrics._src.base.trees import PyTree, filled_from
from t5x_metrics._src.step.averaging import WeightAverage


class TrainState(flax.struct.PyTreeNode):
    """What a training step reads and writes. `step` counts the steps taken.

    >>> TrainState(step=0, params={"w": jax.numpy.ones(2)}).params["w"].shape
    (2,)
    """

    step: jax.Array
    params: PyTree
    opt_state: PyTree = None
    flax_mutables: Mapping[str, PyTree] = flax.struct.field(default_factory=dict)
    _skipped_in_a_row: jax.Array | int = 0  # Stored checkpoints have this name.
    ema: WeightAverage | None = None

    def averaged(self) -> Self:
        """Returns the state with the averaged weights as `params`, if the trainer keeps any."""
        if self.ema is None:
            return self
        means = filled_from(self.params, self.ema.params)
        params = jax.tree.map(lambda mean, x: mean.astype(x.dtype), means, self.params)
        return self.replace(params=params)

    @property
    def skipped_in_a_row(self) -> jax.Array | int:
        """How many of the latest steps `NonFiniteGuard` has skipped."""
        return self._skipped_in_a_row
