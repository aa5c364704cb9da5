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
        values: dict[str, Any] = {"count": self.count} if self.guarded or self.count else {}
        if self.count:
            values["first_step"] = self.first_step
        if self.count and self.guarded:
            values["most_in_a_row"] = self.most_in_a_row
        if self.count and self.first_parameter >= 0:
            values["first_parameter"] = self.parameters[int(self.first_parameter)]
        return values


def first_bad_parameter(gradients: PyTree, new_params: PyTree) -> jax.Array:
    """The index of the first parameter with a bad gradient, else with a bad new value, else -1."""
    # Squared, as the optimiser will: an infinite second moment would freeze the parameter.
    good = [jnp.isfinite(jnp.square(g)).all() for g in jax.tree.leaves(gradients)]
    good += [jnp.isfinite(p).all() for p in jax.tree.leaves(new_params)]
    flags = jnp.stack(good)
    return jnp.where(flags.all(), -1, flags.argmin() % (len(good) // 2)).astype(jnp.int32)


def went_bad(old: PyTree, new: PyTree) -> Any:
    """Whether finite mutable state became non-finite. A running extreme may start at infinity."""
    pairs = zip(_floats(old).values(), _floats(new).values(), strict=True)
    return jnp.array([(jnp.isfinite(a) & ~jnp.isfinite(b)).any() for a, b in pairs], bool).any()


def name_non_finite(state: TrainState) -> str | None:
    """Waits for the device, and names a non-finite parameter or mutable state with a NaN."""
    flags = jax.device_get(_flag(_floats(state.params), _floats(state.flax_mutables)))
    return next((name for group in flags for name, is_bad in group.items() if is_bad), None)


@jax.jit
def _flag(params: PyTree, mutables: PyTree) -> PyTree:
    not_finite = jax.tree.map(lambda x: ~jnp.isfinite(x).all(), params)
    return not_finite, jax.tree.map(lambda x: jnp.isnan(x).any(), mutables)


def _floats(tree: PyTree) -> dict[str, jax.Array]:
    return {k: x for k, x in by_name(tree).items() if jnp.issubdtype(x.dtype, jnp.inexact)}
