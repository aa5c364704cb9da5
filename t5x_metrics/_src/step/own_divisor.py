"""Finds, in a model's trace, a loss that is divided by something counted in its own batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from jax.extend import core

# What lies between such a division and the loss that is returned.
_PASSES_ON = {"add", "sub", "mul", "div", "neg", "reduce_sum", "select_n", "convert_element_type"}


class Source(NamedTuple):
    """What a value was computed from."""

    batch: bool = False
    params: bool = False
    divided: bool = False  # By one number that comes from the batch alone.


def trace_sources(jaxpr: core.Jaxpr, inputs: Sequence[Source]) -> list[Source]:
    """Returns the source of each output, given that of each input."""
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> Source:
        return Source() if isinstance(var, core.Literal) else known.get(var, Source())

    for equation in jaxpr.eqns:
        operands = [read(var) for var in equation.invars]
        if equation.primitive.name in ("jit", "pjit"):
            results = trace_sources(equation.params["jaxpr"].jaxpr, operands)
        else:
            results = [_source_of(equation, operands)] * len(equation.outvars)
        known.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]


def _source_of(equation: Any, operands: Sequence[Source]) -> Source:
    name = equation.primitive.name
    divided = name in _PASSES_ON and any(operand.divided for operand in operands)
    if name == "div":
        denominator = operands[1]
        is_scalar = equation.invars[1].aval.ndim == 0
        divided |= is_scalar and denominator.batch and not denominator.params
    return Source(
        batch=any(operand.batch for operand in operands),
        params=any(operand.params for operand in operands),
        divided=divided,
    )
