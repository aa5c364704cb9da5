"""The settings that optax optimisers keep in their state, at any depth of wrapping."""

from collections.abc import Sequence
from typing import Any

import jax
import optax
import optax.contrib
from jax.extend import core

from t5x_metrics._src.base.trees import PyTree


def nodes_of(kind: type, opt_state: PyTree) -> list[Any]:
    """The states of this kind, those inside others of the kind too."""
    found = []
    for node in jax.tree.leaves(opt_state, is_leaf=lambda node: isinstance(node, kind)):
        if isinstance(node, kind):
            found += [node, *nodes_of(kind, tuple(node))]  # type: ignore[arg-type]
    return found


def injected_settings(opt_state: PyTree) -> list[dict[str, jax.Array]]:
    """The numbers that each `inject_hyperparams` stored. It computes schedules anew itself."""
    return [
        {name: x for name, x in node.hyperparams.items() if name not in node.hyperparams_states}
        for node in nodes_of(optax.InjectStatefulHyperparamsState, opt_state)
    ]


def with_settings_of(fresh: PyTree, opt_state: PyTree) -> PyTree:
    """Returns `opt_state` with the injected settings of a state that was just created."""

    def is_injected(node: Any) -> bool:
        return isinstance(node, optax.InjectStatefulHyperparamsState)

    def replace(stored: Any, new: Any) -> Any:
        if not is_injected(stored):
            return stored
        inner = with_settings_of(new.inner_state, stored.inner_state)
        return stored._replace(hyperparams=new.hyperparams, inner_state=inner)

    return jax.tree.map(replace, opt_state, fresh, is_leaf=is_injected)


def without_interpolation(opt_state: PyTree) -> PyTree:
    """For parameters that are a schedule-free average already, which must not be taken again."""

    def is_schedule_free(node: Any) -> bool:
        return isinstance(node, optax.contrib.ScheduleFreeState)

    def settle(node: Any) -> Any:
        return node._replace(b1=node.b1 * 0 + 1) if is_schedule_free(node) else node

    return jax.tree.map(settle, opt_state, is_leaf=is_schedule_free)


def may_depend_on(jaxpr: core.Jaxpr, inputs: Sequence[core.Var]) -> list[bool]:
    """For each output, false if it is certainly computed without `inputs`."""
    reached = set(inputs)

    def is_reached(var: Any) -> bool:
        return not isinstance(var, core.Literal) and var in reached

    for equation in jaxpr.eqns:
        if any(map(is_reached, equation.invars)):
            reached.update(equation.outvars)
    return list(map(is_reached, jaxpr.outvars))
