"""Applies an optax optimiser to a train state."""

import dataclasses
import logging
from collections.abc import Callable
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib
from jax.tree_util import Partial

from t5x_metrics._src.base.arguments import require_number
from t5x_metrics._src.base.dtypes import widen_half
from t5x_metrics._src.base.trees import PyTree, by_name
from t5x_metrics._src.base.warn_once import warn_once
from t5x_metrics._src.step.optax_state import (
    injected_settings,
    may_depend_on,
    nodes_of,
    with_settings_of,
)
from t5x_metrics._src.step.optimizer import Update
from t5x_metrics._src.step.schedules import LearningRate, NamedSchedule, schedule_of
from t5x_metrics._src.step.state import TrainState

_logger = logging.getLogger(__name__)
# An optax function that takes `learning_rate`, or what one has built.
OptaxChoice: TypeAlias = Callable[..., optax.GradientTransformation] | optax.GradientTransformation


@dataclasses.dataclass(frozen=True, eq=False)
class OptaxOptimizer:
    """An optax optimiser that is given each step's learning rate, so the logged one is its own."""

    make: OptaxChoice
    learning_rate: LearningRate | NamedSchedule | None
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
        elif not (callable(self.learning_rate) or isinstance(self.learning_rate, NamedSchedule)):
            require_number("learning_rate", self.learning_rate)
        if self.max_grad_norm is not None:
            require_number("max_grad_norm", self.max_grad_norm)
        if self.max_grad_norm == 0:
            raise ValueError("`max_grad_norm=0` would zero every gradient. `None` clips nothing.")

    def schedule(self) -> Partial:
        return schedule_of(self.learning_rate)

    def init(self, params: PyTree, rate: jax.Array | None) -> PyTree:
        return self._with_rate(rate).init(widen_half(params))

    def apply(
        self, state: TrainState, gradients: PyTree, loss: jax.Array, rate: jax.Array | None
    ) -> Update:
        if self.max_grad_norm is not None:
            clip = optax.clip_by_global_norm(self.max_grad_norm)
            gradients, _ = clip.update(gradients, optax.EmptyState())
        wide = widen_half(state.params)
        update = jax.jit(self._update, inline=True)  # Traced once, to be read and to be run.
        arguments = rate, gradients, state.opt_state, wide, loss
        updates, opt_state = update(*arguments)

        jaxpr = update.trace(*arguments).jaxpr.jaxpr
        num_rates, num_params = len(jax.tree.leaves(rate)), len(jax.tree.leaves(wide))
        of_rate, of_gradients = jaxpr.invars[:num_rates], jaxpr.invars[num_rates:][:num_params]
        if rate is not None and not any(may_depend_on(jaxpr, of_rate)[:num_params]):
            rate = None
            warn_once(
                self,
                "The optimiser's steps do not read `learning_rate`, so a schedule or a new rate "
                "has no effect, and none is logged. It has a rate of its own, or takes this one "
                "only for its first state, as `optax.rprop` does.",
            )
        self._warn_of_rounding(state.params, may_depend_on(jaxpr, of_gradients)[:num_params])
        if nodes_of(optax.contrib.ScheduleFreeState, opt_state):
            warn_once(
                self,
                "A schedule-free optimiser trains other parameters than those it means to be used. "
                "Evaluations and exports take the trained ones; "
                "`optax.contrib.schedule_free_eval_params` gives the others.",
            )

        def add_update(param: jax.Array, widened: jax.Array, update: jax.Array) -> jax.Array:
            return (widened + update).astype(param.dtype)

        params = jax.tree.map(add_update, state.params, wide, updates)
        plateaus = nodes_of(optax.contrib.ReduceLROnPlateauState, opt_state)
        new = state.replace(step=state.step + 1, params=params, opt_state=opt_state)
        return Update(new, rate, tuple(plateau.scale for plateau in plateaus))

    def check_restored(self, state: TrainState) -> None:
        """A built optimiser's injected settings are its state, which a hook may have changed."""
        stored = injected_settings(state.opt_state)
        if not stored or not isinstance(self.make, optax.GradientTransformation):
            return
        given = jax.jit(lambda params: injected_settings(self.init(params, None)))(state.params)
        for before, now in zip(jax.device_get(stored), jax.device_get(given), strict=True):
            for name in before:
                if not np.array_equal(before[name], now[name]):
                    _logger.warning(
                        "The optimiser goes on with the checkpoint's `%s`, %s, and not with %s. "
                        "To change it, pass the optimiser's function without calling it.",
                        name,
                        before[name],
                        now[name],
                    )

    def _update(
        self,
        rate: jax.Array | None,
        gradients: PyTree,
        opt_state: PyTree,
        params: PyTree,
        loss: jax.Array,
    ) -> tuple[PyTree, PyTree]:
        optimizer = self._with_rate(rate)
        if rate is not None and injected_settings(opt_state):
            # `inject_hyperparams` reads its settings from the state, where step 0 put them.
            opt_state = with_settings_of(optimizer.init(params), opt_state)
        try:
            return optimizer.update(gradients, opt_state, params, value=loss)
        except TypeError as error:  # A chain's signature does not say what its members take.
            if "unexpected keyword argument 'value'" not in str(error):
                raise
        return optimizer.update(gradients, opt_state, params)

    def _with_rate(self, rate: jax.Array | None) -> optax.GradientTransformation:
        if isinstance(self.make, optax.GradientTransformation):
            return self.make
        return self.make(learning_rate=rate)

    def _warn_of_rounding(self, params: PyTree, are_trained: list[bool]) -> None:
        narrow = [
            (name, param.dtype)
            for (name, param), is_trained in zip(by_name(params).items(), are_trained, strict=False)
            if is_trained and jnp.issubdtype(param.dtype, jnp.floating) and param.dtype.itemsize < 4
        ]
        if narrow:
            name, dtype = narrow[0]
            warn_once(
                self,
                f"{len(narrow)} trained parameter(s) have less than float32's precision, such as "
                f"{name} in {dtype}. An update below about {float(jnp.finfo(dtype).eps) / 4:.2%} "
                "of such a weight rounds away, so training may stall. Keep parameters in float32, "
                "and cast them inside `loss_fn`.",
            )
