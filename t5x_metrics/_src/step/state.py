"""The train state."""

from collections.abc import Mapping

import flax.struct
import jax

from t5x_metrics._src.base.trees import PyTree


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

    @property
    def skipped_in_a_row(self) -> jax.Array | int:
        """How many of the latest steps `NonFiniteGuard` has skipped."""
        return self._skipped_in_a_row
