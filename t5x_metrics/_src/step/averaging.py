"""An exponential moving average of the trained parameters."""

import math
from typing import Self

import flax.struct
import jax
import jax.numpy as jnp

from t5x_metrics._src.base.trees import PyTree, widen_half


class WeightAverage(flax.struct.PyTreeNode):
    """The mean of the parameters after each of `steps` steps, weighed by `decay ** age`.

    Stored checkpoints have these fields' names.
    """

    params: PyTree  # At least float32, and `None` for a frozen parameter.
    steps: jax.Array

    @classmethod
    def start(cls, params: PyTree) -> Self:
        """`params` stand for the average until the first step, and have no weight in it."""
        return cls(jax.tree.map(jnp.copy, widen_half(params)), jnp.int32(0))

    def add(self, params: PyTree, decay: float) -> Self:
        steps = self.steps + 1
        newest_share = (1 - decay) / -jnp.expm1(steps * math.log(decay))

        def move(mean: jax.Array, param: jax.Array) -> jax.Array:
            return (mean + newest_share * (param - mean)).astype(mean.dtype)

        return self.replace(params=jax.tree.map(move, self.params, widen_half(params)), steps=steps)
