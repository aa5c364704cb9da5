"""What the step needs of an optimiser."""

from typing import Any, NamedTuple, Protocol

import jax
from jax.tree_util import Partial

from t5x_metrics._src.base.trees import PyTree
from t5x_metrics._src.step.state import TrainState

Settings = list[dict[str, Any]]  # Numbers by name, for each `inject_hyperparams`.


class Update(NamedTuple):
    state: TrainState  # One step on, with new parameters and optimiser state.
    rate: jax.Array | None  # The learning rate that was applied, if it is known.
    plateau_scales: tuple[jax.Array, ...] = ()  # What each `reduce_on_plateau` multiplied by.


class UpdateRule(Protocol):
    """Turns a gradient into the next state, inside the compiled step."""

    def apply(
        self, state: TrainState, gradients: PyTree, loss: jax.Array, rate: jax.Array | None
    ) -> Update: ...


class Optimizer(UpdateRule, Protocol):
    """An update rule that also creates its own state."""

    def schedule(self) -> Partial:
        """Returns the function from a step to its `rate`, to be passed into compiled programs."""

    def init(self, params: PyTree, rate: jax.Array | None) -> PyTree:
        """Returns the optimiser's state at step 0, which has this rate."""

    def settings(self, params: PyTree, opt_state: PyTree) -> Settings:
        """Those that it was given and keeps in its state, where a hook may change them."""

    def apply_changes(self, opt_state: PyTree, then: Settings | None, now: Settings) -> None:
        """Puts into a restored state each setting that is given otherwise `now` than `then`."""
