"""Finds, on the device, the steps that went NaN or infinite."""

from typing import Any, Self

import flax.struct
import jax
import jax.numpy as jnp

from t5x_metrics._src.base.trees import PyTree, by_name
from t5x_metrics._src.metrics.base import Metric
from t5x_metrics._src.step.state import TrainState


class NonFiniteSteps(Metric):
    """How many steps were not finite, and the first of them, with its first bad parameter."""

    count: jax.Array
    first_step: jax.Array
    first_parameter: jax.Array  # An index into `parameters`, or -1 if none was bad.
    most_in_a_row: jax.Array
    parameters: tuple[str, ...] = flax.struct.field(pytree_node=False)
    guarded: bool = flax.struct.field(pytree_node=False)

    def merge(self, other: Self) -> Self:
        return self.replace(
            count=self.count + other.count,
            first_step=jnp.where(self.count > 0, self.first_step, other.first_step),
            first_parameter=jnp.where(self.count > 0, self.first_parameter, other.first_parameter),
            most_in_a_row=jnp.maximum(self.most_in_a_row, other.most_in_a_row),
        )

    def compute(self) -> dict[str, Any]:  # type: ignore[override]
        if not self.count:
            return {"count": self.count} if self.guarded else {}
        values: dict[str, Any] = {"count": self.count, "first_step": self.first_step}
        if self.guarded:
            values["most_in_a_row"] = self.most_in_a_row
        if self.first_parameter >= 0:
            values["first_parameter"] = self.parameters[int(self.first_parameter)]
        return values


def first_bad_parameter(gradients: PyTree, new_params: PyTree) -> jax.Array:
    """The index of the first parameter with a bad gradient, else with a bad new value, else -1."""
    # Squared, as the optimiser will: an infinite second moment would freeze the parameter.
    good_gradients = [jnp.isfinite(jnp.square(x)).all() for x in jax.tree.leaves(gradients)]
    good_params = [jnp.isfinite(x).all() for x in jax.tree.leaves(new_params)]
    is_good = jnp.stack(good_gradients + good_params)
    return jnp.where(is_good.all(), -1, is_good.argmin() % len(good_params)).astype(jnp.int32)


def went_bad(old: PyTree, new: PyTree) -> jax.Array:
    """Whether finite mutable state became non-finite. A running extreme may start at infinity."""
    pairs = zip(_floats(old).values(), _floats(new).values(), strict=True)
    flags = [(jnp.isfinite(before) & ~jnp.isfinite(after)).any() for before, after in pairs]
    return jnp.array(flags, bool).any()


def name_non_finite(state: TrainState) -> str | None:
    """Waits for the device, and names a non-finite parameter or mutable state with a NaN."""
    flags = _flag_bad_arrays(_floats(state.params), _floats(state.flax_mutables))
    of_params, of_mutables = jax.device_get(flags)
    for name, is_bad in [*of_params.items(), *of_mutables.items()]:
        if is_bad:
            return name
    return None


@jax.jit
def _flag_bad_arrays(params: PyTree, mutables: PyTree) -> tuple[PyTree, PyTree]:
    not_finite = jax.tree.map(lambda x: ~jnp.isfinite(x).all(), params)
    has_nan = jax.tree.map(lambda x: jnp.isnan(x).any(), mutables)
    return not_finite, has_nan


def _floats(tree: PyTree) -> dict[str, jax.Array]:
    return {name: x for name, x in by_name(tree).items() if jnp.issubdtype(x.dtype, jnp.inexact)}
