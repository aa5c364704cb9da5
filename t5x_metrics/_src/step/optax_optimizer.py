"""Applies an optax optimiser to a train state."""

import dataclasses
import logging
from collections.abc import Callable
from typing import TypeAlias

import jax
import numpy as np
import optax
import optax.contrib
from jax.tree_util import Partial

from t5x_metrics._src.base.arguments import require_number
from t5x_metrics._src.base.trees import PyTree
from t5x_metrics._src.sharding.placement import put
from t5x_metrics._src.step.optax_state import (
    injected_settings,
    may_depend_on,
    nodes_of,
    with_settings_of,
)
from t5x_metrics._src.step.schedules import LearningRate, NamedSchedule, schedule_of
from t5x_metrics._src.step.state import Settings, TrainState, Update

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
        opt_state = self._with_rate(rate).init(params)
        if nodes_of(optax.LookaheadState, opt_state):
            raise ValueError(
                "`optimizer` is `optax.lookahead`, which needs a fast and a slow copy of the "
                "parameters. Use its inner optimiser, and `ema_decay` (EMA_DECAY) for slow weights."
            )
        return opt_state

    def apply(
        self, state: TrainState, gradients: PyTree, loss: jax.Array, rate: jax.Array | None
    ) -> Update:
        if self.max_grad_norm is not None:
            clip = optax.clip_by_global_norm(self.max_grad_norm)
            gradients, _ = clip.update(gradients, optax.EmptyState())
        update = jax.jit(self._update, inline=True)  # Traced once, to be read and to be run.
        arguments = rate, gradients, state.opt_state, state.params, loss
        updates, opt_state = update(*arguments)

        jaxpr = update.trace(*arguments).jaxpr.jaxpr
        num_params = len(jax.tree.leaves(state.params))
        if rate is not None and not any(may_depend_on(jaxpr, jaxpr.invars[:1])[:num_params]):
            self._require_first_state_to_read(rate, state.params)
            rate = None
        params = optax.apply_updates(state.params, updates)
        plateaus = nodes_of(optax.contrib.ReduceLROnPlateauState, opt_state)
        new = state.replace(step=state.step + 1, params=params, opt_state=opt_state)
        return Update(new, rate, tuple(plateau.scale for plateau in plateaus))

    def settings(self, params: PyTree, opt_state: PyTree) -> Settings:
        """Only a built optimiser has any: a function's are made anew in each step."""
        is_built = isinstance(self.make, optax.GradientTransformation)
        if not (is_built and injected_settings(opt_state)):
            return []
        given = jax.jit(lambda params: injected_settings(self.init(params, None)))(params)
        return jax.tree.map(lambda x: x.tolist(), jax.device_get(given))

    def apply_changes(self, opt_state: PyTree, then: Settings | None, now: Settings) -> None:
        nodes = nodes_of(optax.InjectStatefulHyperparamsState, opt_state)
        for index, (given, node) in enumerate(zip(now, nodes, strict=False)):
            for name, value in given.items():
                stored = node.hyperparams[name]
                if then and then[index][name] != value:
                    node.hyperparams[name] = put(value, stored.sharding, stored.dtype)
                elif not then and not np.array_equal(stored, value):
                    _logger.warning(
                        "The checkpoint does not say whether a hook set `%s` to %s, so that stays, "
                        "and %s is not used. To change it, pass the optimiser's function uncalled.",
                        name,
                        stored,
                        value,
                    )

    def _require_first_state_to_read(self, rate: jax.Array, params: PyTree) -> None:
        """As `optax.rprop`'s does, which then adapts a rate of its own."""
        jaxpr = jax.make_jaxpr(lambda rate, params: self.init(params, rate))(rate, params).jaxpr
        is_schedule = callable(self.learning_rate) or isinstance(self.learning_rate, NamedSchedule)
        if is_schedule or not any(may_depend_on(jaxpr, jaxpr.invars[:1])):
            raise ValueError(
                "The optimiser's steps do not read `learning_rate` (LEARNING_RATE), so it would "
                "have no effect. Have its function pass the rate on. Or give the optimiser already "
                "built, with `learning_rate=None`."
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
