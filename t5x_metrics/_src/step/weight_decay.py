"""Weight decay that spares norms and biases, for any optax optimiser."""

import inspect
import re
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
import optax.contrib

from t5x_metrics._src.base.arguments import require_number
from t5x_metrics._src.base.trees import PyTree, key_name
from t5x_metrics._src.step.optax_state import nodes_of

# Norms and biases have several axes too, in attention or when layers are stacked for a scan.
_NORM_OR_BIAS = re.compile(
    r"(\b|_)(bias|scale)$|(norm|bias|\bln)(_?\d+|_f)?(/(?!kernel$)[^/]+)?$", re.IGNORECASE
)
Maker = Callable[..., optax.GradientTransformation]


def with_weight_decay(make: object, decay: float) -> Maker:
    """Takes and returns a function from `learning_rate` to an optimiser.

    One that takes a decay and a mask applies them in its own way. After any other, each step
    shrinks the weights by `learning_rate * decay`, as in AdamW.
    """
    require_number("weight_decay", decay)
    if not callable(make):
        raise ValueError(
            "`weight_decay` (WEIGHT_DECAY) cannot change an optimiser that is already built. "
            "Pass its function, `optax.adamw` or in gin `@optax.adamw`, without brackets."
        )
    takes = inspect.signature(make).parameters
    mask_argument = next((name for name in ("weight_decay_mask", "mask") if name in takes), None)

    def build(learning_rate: jax.Array, params: PyTree) -> optax.GradientTransformation:
        # The mask is a tree, because `optax.inject_hyperparams` takes a function for a schedule.
        mask = jax.tree.map_with_path(_is_decayed, params)
        if decay and not any(jax.tree.leaves(mask)):
            raise ValueError(
                "`weight_decay` (WEIGHT_DECAY) would have no effect: it spares norms, biases and "
                "what has fewer than two axes, and nothing else is trained. Leave it out. To decay "
                "every parameter, give the decay to the optimiser itself."
            )
        if "weight_decay" in takes and mask_argument:
            return make(learning_rate=learning_rate, weight_decay=decay, **{mask_argument: mask})
        own_decay = {"weight_decay": 0.0} if "weight_decay" in takes else {}
        built = make(learning_rate=learning_rate, **own_decay)
        return _shrinking(built, learning_rate * decay, mask)

    def make_with_decay(learning_rate: jax.Array) -> optax.GradientTransformation:
        def init(params: PyTree) -> PyTree:
            return build(learning_rate, params).init(params)

        def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> Any:
            return build(learning_rate, params).update(updates, state, params, **extra)

        return optax.GradientTransformationExtraArgs(init, update)

    return make_with_decay


def _is_decayed(path: tuple[Any, ...], param: jax.Array) -> bool:
    return param.ndim >= 2 and not _NORM_OR_BIAS.search(key_name(path))


def _shrinking(
    optimizer: optax.GradientTransformation, share: jax.Array, mask: PyTree
) -> optax.GradientTransformationExtraArgs:
    """Its state is the optimiser's own, so that a resumed run may add a decay or drop it."""

    def update(updates: PyTree, state: PyTree, params: PyTree = None, **extra: Any) -> Any:
        updates, state = optimizer.update(updates, state, params, **extra)
        applied_share = share * _own_factor(state)

        def shrink(update: jax.Array, param: jax.Array, is_decayed: bool) -> jax.Array:
            return update - applied_share * param if is_decayed else update

        return jax.tree.map(shrink, updates, params, mask), state

    return optax.GradientTransformationExtraArgs(optimizer.init, update)


def _own_factor(state: PyTree) -> jax.Array:
    """What the optimiser has multiplied this step's update by, and so must the decay be."""
    factor = jnp.float32(1)
    for plateau in nodes_of(optax.contrib.ReduceLROnPlateauState, state):
        factor *= plateau.scale
    for accumulation in nodes_of(optax.MultiStepsState, state):
        factor = jnp.where(accumulation.mini_step == 0, factor, 0)  # Else it only collected.
    return factor
