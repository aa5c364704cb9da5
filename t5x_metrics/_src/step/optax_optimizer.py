"""Applies an optax optimiser to a train state."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import optax

from t5x_metrics._src.base.arguments import require_number
from t5x_metrics._src.base.dtypes import as_float, widen_half
from t5x_metrics._src.base.trees import PyTree
from t5x_metrics._src.step.state import TrainState

# An optax function that takes `learning_rate`, or what one has built.
OptaxChoice: TypeAlias = Callable[..., optax.GradientTransformation] | optax.GradientTransformation
LearningRate = float | Callable[[jax.Array], jax.typing.ArrayLike]  # Or a schedule, by step.


@dataclasses.dataclass(frozen=True)
class OptaxOptimizer:
    """An optax optimiser that is given each step's learning rate, so the logged one is its own."""

    make: OptaxChoice
    learning_rate: LearningRate | None
    max_grad_norm: float | None

    def __post_init__(self) -> None:
        if isinstance(self.make, optax.GradientTransformation):
            if self.learning_rate is not None:
                raise ValueError(
                    "The optimiser is already built, so `learning_rate` would have no effect. "
                    "Pass its function, `optax.adamw` or in gin `@optax.adamw`, without brackets."
                )
        elif not callable(self.make):
            raise TypeError(f"`optimizer` must be like `@optax.adamw`, not {self.make!r}.")
        elif not callable(self.learning_rate):
            require_number("learning_rate", self.learning_rate)
        if self.max_grad_norm is not None:
            require_number("max_grad_norm", self.max_grad_norm)
        if self.max_grad_norm == 0:
            raise ValueError("`max_grad_norm=0` would zero every gradient. `None` clips nothing.")

    def rate(self, step: jax.Array) -> jax.Array | None:
        rate = self.learning_rate(step) if callable(self.learning_rate) else self.learning_rate
        if callable(rate):
            raise TypeError("`learning_rate` must be a schedule, not its maker. Add `()` in gin.")
        return None if rate is None else as_float(rate)

    def init(self, params: PyTree) -> PyTree:
        return self._at(jnp.int32(0)).init(widen_half(params))

    def apply(self, state: TrainState, gradients: PyTree) -> TrainState:
        if self.max_grad_norm is not None:
            clip = optax.clip_by_global_norm(self.max_grad_norm)
            gradients, _ = clip.update(gradients, optax.EmptyState())
        wide = widen_half(state.params)
        updates, opt_state = self._at(state.step).update(gradients, state.opt_state, wide)

        def add_update(param: jax.Array, widened: jax.Array, update: jax.Array) -> jax.Array:
            return (widened + update).astype(param.dtype)

        params = jax.tree.map(add_update, state.params, wide, updates)
        return state.replace(step=state.step + 1, params=params, opt_state=opt_state)

    def _at(self, step: jax.Array) -> optax.GradientTransformation:
        if isinstance(self.make, optax.GradientTransformation):
            return self.make
        return self.make(learning_rate=self.rate(step))
