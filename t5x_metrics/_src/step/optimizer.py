"""What the step needs of an optimiser."""

from typing import Protocol

import jax

from t5x_metrics._src.base.trees import PyTree
from t5x_metrics._src.step.state import TrainState


class UpdateRule(Protocol):
    """Turns a gradient into the next state, inside the compiled step."""

    def rate(self, step: jax.Array) -> jax.Array | None:
        """The learning rate that `apply` uses after `step` steps, if it is known."""

    def apply(self, state: TrainState, gradients: PyTree) -> TrainState:
        """Returns the state one step on, with new parameters and optimiser state."""


class Optimizer(UpdateRule, Protocol):
    """An update rule that also creates its own state."""

    def init(self, params: PyTree) -> PyTree:
        """Returns the optimiser's state at step 0."""
