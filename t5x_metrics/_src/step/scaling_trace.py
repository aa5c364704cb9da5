"""Finds the `Scaling` of each output of a function, from its traces at two batch sizes.

The second trace has twice the rows. Comparing the two shows which axes run over rows and which
constants came from the batch's shape, whatever the code that made them looked like.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from t5x_metrics._src.step import scaling
from t5x_metrics._src.step.scaling import Place, Scaling

# An operation in none of these tables keeps its operands' degree, and sums any rows that it
# removes. So one that is unknown here cannot make a sum look like a mean.
_FUNCTIONS = {
    *("exp", "exp2", "expm1", "log", "log1p", "logistic", "tanh", "erf", "sin", "cos", "sign"),
    *("eq", "ne", "lt", "le", "gt", "ge", "is_finite", "argmax", "argmin", "pow"),
}
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "square": 2}
_LAYERS = {"dot_general", "conv_general_dilated"}
_EXTREMES = {"reduce_max", "reduce_min", "reduce_and", "reduce_or", "reduce_prod", "top_k"}
_PICKS = {"slice", "dynamic_slice", "gather"}
_ONE_TO_ONE = {"optimization_barrier", "device_put"}
_MOST_PASSES = 4  # Through a loop's body, for what its carried values pass to each other.

Calls = tuple[int, ...] | None  # The equations that lead into a body, if it can be run alone.


class TracesDifferError(Exception):
    """The function runs other operations on the larger batch."""


def trace_scalings(
    small: core.ClosedJaxpr, large: core.ClosedJaxpr, inputs: Sequence[Scaling], calls: Calls = ()
) -> list[Scaling]:
    """Given one trace twice, it finds no degrees, and takes any scalar of the batch for a total."""
    return _Reader(has_two_sizes=small is not large).body(small, large, inputs, calls)


def value_at(place: Place, trace: core.ClosedJaxpr, inputs: Sequence[Any]) -> jax.Array:
    """Runs a trace as far as `place`. The compiler drops what that value does not need."""
    index, *deeper = place.equations
    equation = trace.jaxpr.eqns[index]
    if deeper:
        operands = _run(trace, index, equation.invars, inputs)
        return value_at(Place(tuple(deeper), place.output), _bodies(equation)[0], operands)
    return _run(trace, index + 1, equation.outvars, inputs)[place.output]


def _run(trace: core.ClosedJaxpr, stop: int, outputs: Any, inputs: Sequence[Any]) -> list[Any]:
    equations = [equation for equation in trace.jaxpr.eqns[:stop] if equation.outvars]
    jaxpr = trace.jaxpr.replace(eqns=equations, outvars=outputs)
    return core.jaxpr_as_fun(core.ClosedJaxpr(jaxpr, trace.consts))(*inputs)


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Each method takes a part of the small trace, and the same part of the large one."""

    has_two_sizes: bool

    def body(
        self,
        small: core.ClosedJaxpr,
        large: core.ClosedJaxpr,
        inputs: Sequence[Scaling],
        calls: Calls = None,
    ) -> list[Scaling]:
        if _outline(small) != _outline(large):
            raise TracesDifferError
        known = dict(zip(small.jaxpr.invars, inputs, strict=True))
        constants = map(_of_constant, small.consts, large.consts)
        known.update(zip(small.jaxpr.constvars, constants, strict=True))

        def read(var: Any, twin: Any) -> Scaling:
            if isinstance(var, core.Literal):
                return _of_constant(var.val, getattr(twin, "val", var.val))
            return known[var]

        for index, (equation, twin) in enumerate(zip(small.eqns, large.eqns, strict=True)):
            operands = list(map(read, equation.invars, twin.invars))
            here = None if calls is None else (*calls, index)
            results = self._equation(equation, twin, operands, here)
            known.update(zip(equation.outvars, results, strict=True))
        return list(map(read, small.jaxpr.outvars, large.jaxpr.outvars))

    def _equation(
        self, small: Any, large: Any, operands: list[Scaling], here: Calls
    ) -> list[Scaling]:
        name = small.primitive.name
        bodies = list(zip(_bodies(small), _bodies(large), strict=True))
        if name in _ONE_TO_ONE:
            return operands
        if name == "cond":
            branches = [self.body(*pair, operands[1:]) for pair in bodies]
            choices = map(scaling.join, zip(*branches, strict=True))
            return [scaling.depending_on(choice, operands[:1]) for choice in choices]
        if name in ("scan", "while"):
            results = self._loop(small, large, operands)
        elif len(bodies) == 1 and _is_call(small, bodies[0][0]):
            return self.body(*bodies[0], operands, None if name == "shard_map" else here)
        else:
            results = [self._operation(small, large, operands)] * len(small.outvars)

        def with_place(output: int, result: Scaling) -> Scaling:
            is_count = (
                result.is_total and result.has_degree(1) and _size(small.outvars[output]) == 1
            )
            if is_count and here and result.place is None:
                return result.replace(place=Place(here, output))
            return result

        return [with_place(output, result) for output, result in enumerate(results)]

    def _loop(self, small: Any, large: Any, operands: list[Scaling]) -> list[Scaling]:
        """What a loop over rows carries is taken to be their sum."""
        params = small.params
        if small.primitive.name == "scan":
            key, start, num_carried = "jaxpr", *_constants_and_carried(small)
            steps = _degree(params["length"], large.params["length"])
        else:
            operands = operands[params["cond_nconsts"] :]
            key, start, num_carried = "body_jaxpr", params["body_nconsts"], len(small.outvars)
            steps = max(map(_degree_of_size, small.invars, large.invars))
        carried = slice(start, start + num_carried)
        inputs = list(operands)
        for _ in range(_MOST_PASSES):
            results = self.body(params[key], large.params[key], inputs)
            following = list(map(scaling.join, zip(operands[carried], results, strict=False)))
            if following == inputs[carried]:
                break
            inputs[carried] = following
        for index in range(num_carried):
            degree = steps - _degree_of_size(small.outvars[index], large.outvars[index])
            if self._reduces_rows(small.outvars[index], degree):
                results[index] = scaling.over_rows(results[index], degree)
        return results

    def _operation(self, small: Any, large: Any, operands: list[Scaling]) -> Scaling:
        name = small.primitive.name
        result = _elementwise(small, operands)
        if name == "cumsum":
            degree = _degree_of_axes(small, large, [small.params["axis"]])
            return result.replace(low=result.low + degree, high=result.high + degree)
        if name in _PICKS or not (small.invars and small.outvars):
            return result
        if name == "dot_general":
            (contracted, _), _ = small.params["dimension_numbers"]
            degree = _degree_of_axes(small, large, contracted)
        else:
            before = max(map(_degree_of_size, small.invars, large.invars))
            degree = before - _degree_of_size(small.outvars[0], large.outvars[0])
        shrinks = max(map(_size, small.invars)) > _size(small.outvars[0])
        may_reduce = self.has_two_sizes or shrinks or name.startswith("reduce_")
        if may_reduce and self._reduces_rows(small.outvars[0], degree):
            total = scaling.over_rows(result, degree)
            if name == "reduce_sum" and _degree_of_size(small.outvars[0], large.outvars[0]) > 0:
                total = total.replace(low=result.low)  # Of pairs of rows, it may pick just one.
            return scaling.function_of([total]) if name in _EXTREMES else total
        if name in _LAYERS:  # What was divided by a count before them is an input, not a loss.
            result = result.replace(counts=frozenset())
        if result.of_rows and result.high > 0 and result.low != result.high:
            # Rows that were sorted into slots, as for experts, were not really summed.
            return result.replace(low=0.0, high=0.0)
        return result

    def _reduces_rows(self, output: Any, degree: float) -> bool:
        return degree > 0 if self.has_two_sizes else not _shape(output)


def _constants_and_carried(scan: Any) -> tuple[int, int]:
    """How many of a scan's operands are of each kind."""
    if "num_consts" in scan.params:  # As in JAX 0.10.
        return scan.params["num_consts"], scan.params["num_carry"]
    constants, carried, _ = map(list, scan.params["ft_in"].update(scan.invars).unpack())
    return len(constants), len(carried)


def _elementwise(equation: Any, operands: list[Scaling]) -> Scaling:
    """What an operation gives, apart from any axis that it removes."""
    name = equation.primitive.name
    if (exponent := _exponent(equation)) is not None:
        return scaling.power(operands[0], exponent)
    if name in _FUNCTIONS:
        return scaling.function_of(operands)
    if name == "mul" and any(_literal(var) == 0 for var in equation.invars):
        return Scaling()  # A term that is switched off.
    if name == "mul" or name in _LAYERS:
        return scaling.product(*operands)
    if name == "div":
        return scaling.quotient(*operands)
    if name == "select_n":
        data, indices = operands[1:], operands[:1]
    elif name in _PICKS:
        data, indices = operands[:1], operands[1:]
    elif name == "dynamic_update_slice":
        data, indices = operands[:2], operands[2:]
    elif name.startswith("scatter"):
        data, indices = operands[::2], operands[1:2]
    else:
        data, indices = operands, []
    return scaling.depending_on(scaling.join(data), indices)


def _exponent(equation: Any) -> float | None:
    name = equation.primitive.name
    if name == "integer_pow":
        return equation.params["y"]
    if name == "pow":
        return _literal(equation.invars[1])
    return _POWERS.get(name)


def _literal(var: Any) -> float | None:
    is_number = isinstance(var, core.Literal) and not _shape(var) and np.isrealobj(var.val)
    return float(var.val) if is_number else None


def _of_constant(small: Any, large: Any) -> Scaling:
    """A constant such as `1 / len(x)`, or an array that is full of one, differs between traces."""
    if small is large or not hasattr(small, "real") or isinstance(small, jax.core.Tracer):
        return Scaling()
    if jax.dtypes.issubdtype(getattr(small, "dtype", float), jax.dtypes.extended):
        return Scaling()
    values = [np.unique(np.asarray(constant)) for constant in (small, large)]
    if any(len(distinct) != 1 for distinct in values):
        return Scaling()
    degree = _degree(*(abs(distinct.item()) for distinct in values))
    return Scaling(low=degree, high=degree)


def _degree(small: float, large: float) -> float:
    is_usable = 0 < small < math.inf and 0 < large < math.inf
    return round(math.log2(large / small), 4) if is_usable else 0.0


def _degree_of_size(small: Any, large: Any) -> float:
    return _degree(_size(small), _size(large))


def _degree_of_axes(small: Any, large: Any, axes: Sequence[int]) -> float:
    """Of these axes of an equation's first operand."""
    before, after = _shape(small.invars[0]), _shape(large.invars[0])
    return sum(_degree(before[axis], after[axis]) for axis in axes)


def _shape(var: Any) -> tuple[int, ...]:
    return getattr(var.aval, "shape", ())  # A token has none.


def _size(var: Any) -> int:
    return math.prod(_shape(var))


def _outline(trace: core.ClosedJaxpr) -> tuple[Any, ...]:
    operations = [(eq.primitive.name, len(eq.invars), len(eq.outvars)) for eq in trace.eqns]
    return len(trace.consts), len(trace.jaxpr.invars), len(trace.jaxpr.outvars), operations


def _bodies(equation: Any) -> list[core.ClosedJaxpr]:
    bodies = []
    for param in equation.params.values():
        for value in param if isinstance(param, tuple) else [param]:
            if isinstance(value, core.ClosedJaxpr):
                bodies.append(value)
            elif isinstance(value, core.Jaxpr) and not value.constvars:
                bodies.append(core.ClosedJaxpr(value, []))
    return bodies


def _is_call(equation: Any, body: core.ClosedJaxpr) -> bool:
    """As `jit`, `checkpoint`, `custom_vjp` and `shard_map` are, and a reducer's body is not."""

    def ranks(holder: Any) -> list[list[int]]:
        return [[len(_shape(var)) for var in side] for side in (holder.invars, holder.outvars)]

    return ranks(equation) == ranks(body.jaxpr)
