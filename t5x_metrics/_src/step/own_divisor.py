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


def trace_sources(jaxpr: Any, inputs: Sequence[Source]) -> list[Source]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> Source:
        return Source() if isinstance(var, core.Literal) else known.get(var, Source())

    for equation in jaxpr.eqns:
        name, operands = equation.primitive.name, [read(var) for var in equation.invars]
        if name in ("jit", "pjit"):
            results = trace_sources(equation.params["jaxpr"].jaxpr, operands)
        else:
            merged = Source(*map(any, zip(Source(), *operands, strict=True)))
            by_scalar = name == "div" and equation.invars[1].aval.ndim == 0
            divides = by_scalar and operands[1].batch and not operands[1].params
            divided = divides or (merged.divided and name in _PASSES_ON)
            results = [merged._replace(divided=divided)] * len(equation.outvars)
        known.update(zip(equation.outvars, results, strict=True))
    return [read(var) for var in jaxpr.outvars]
