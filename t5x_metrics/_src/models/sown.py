"""Finds a loss that a Flax module sows and that nothing uses.

Flax drops a sown value in silence unless its collection is asked for, and has no hook on `sow`. So
while a loss is traced, `sow` also marks its value in the trace, where the marks are then followed.
"""

import contextlib
import functools
import re
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.ad_checkpoint import checkpoint_name
from jax.extend import core

from t5x_metrics._src.base.trees import PyTree, by_name, key_name

_SOWN, _STORED = "sown: ", "stored: "  # What a mark's name starts with.
_TRAINED = object()  # Reaches whatever has a gradient.
_CALLS = (
    *("jit", "closed_call", "checkpoint", "remat2", "custom_jvp_call", "custom_vjp_call"),
    *("scan", "cond", "shard_map"),
)


def mark_sown(name: str, value: PyTree) -> None:
    """Marks what may be a loss: one number, one a row, or an array that is called a loss."""
    for array in filter(_is_traced_float, jax.tree.leaves(value)):
        if array.ndim <= 1 or "loss" in name.lower():
            checkpoint_name(array, _SOWN + name)


def mark_stored(mutables: PyTree) -> PyTree:
    """Marks the state that a model returns, through which no gradient passes."""
    return jax.tree.map_with_path(
        lambda path, x: checkpoint_name(x, _STORED + key_name(path)) if _is_traced_float(x) else x,
        mutables,
    )


def _is_traced_float(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer) and jnp.issubdtype(value.dtype, jnp.floating)


@contextlib.contextmanager
def marking_sown() -> Iterator[None]:
    """Has `sow` mark its values, in whichever of Linen and NNX the program uses."""
    with contextlib.ExitStack() as stack:
        for library in filter(None, map(sys.modules.get, ("flax.linen", "flax.nnx"))):
            if not hasattr(library.Module.sow, "marks"):
                stack.callback(setattr, library.Module, "sow", library.Module.sow)
                library.Module.sow = _marking(library.Module.sow)
        yield


def _marking(original: Any) -> Any:
    @functools.wraps(original)
    def sow(module: Any, *args: Any, **keywords: Any) -> Any:
        stored = original(module, *args, **keywords)
        given = dict(zip(("col", "name", "value"), args, strict=False)) | keywords
        collection: Any = given.get("col", given.get("variable_type"))
        is_linen = hasattr(type(module), "scope")  # An NNX module does not know its path.
        path = module.path if is_linen else [type(module).__name__]
        name = "/".join([getattr(collection, "__name__", collection), *path, given["name"]])
        mark_sown(name, given["value"])
        return stored

    sow.marks = True  # type: ignore[attr-defined]
    return sow


class _Loss(NamedTuple):
    name: str
    place: int  # Layers may share a name.


def require_sown_used(trace: Any, trained: PyTree, mutables: PyTree, spared: str | None) -> None:
    """Takes the trace from those two trees to the loss and metrics. `spared` is `not_losses`."""
    state, found = list(by_name(mutables)), list[_Loss]()
    sources = [*[_TRAINED] * len(jax.tree.leaves(trained)), *state]
    used = frozenset().union(*_follow(trace.jaxpr, [frozenset([x]) for x in sources], found))
    for loss in found:
        if spared is not None and re.search(spared, loss.name):
            continue
        if loss not in used:
            raise ValueError(
                f"The model sows or stores `{loss.name}`, which has a gradient but reaches neither "
                "the loss nor a metric. If it is a loss, put it among the metrics in "
                "`AuxLosses.from_model_output(sown)`. In Linen, `apply(..., mutable=[collection])` "
                "returns `sown`, and `nn.scan` and `nn.vmap` need the collection in "
                "`variable_axes`. In NNX, `nnx.capture` or `nnx.pop` does. A `forward_fn` returns "
                "it by row for `batch_loss_fn`. If it is no loss, name it in the model's "
                "`not_losses`, a regular expression."
            )
        if any(f"{name}/".startswith(f"{loss.name}/") for name in used.intersection(state)):
            raise ValueError(
                f"The model sows `{loss.name}`, but keeps it as state too, so an earlier value "
                "counts again. Leave its collection out in `get_initial_variables`, or if it is no "
                "loss, name it in the model's `not_losses`, a regular expression."
            )


_Reach = frozenset[Any]  # What a value is computed from: `_TRAINED`, state by name, and losses.


def _follow(jaxpr: Any, inputs: Sequence[_Reach], found: list[_Loss]) -> list[_Reach]:
    """Returns what reaches each output, and adds to `found` the marked values with a gradient."""
    # A mark is on its operand, which the module may also return, and so use without `sow`.
    marks: dict[Any, list[str]] = {}
    for equation in jaxpr.eqns:
        if _mark_of(equation) and not isinstance(equation.invars[0], core.Literal):
            marks.setdefault(equation.invars[0], []).append(_mark_of(equation))
    reaches: dict[Any, _Reach] = {}

    def read(var: Any) -> _Reach:
        return frozenset() if isinstance(var, core.Literal) else reaches.get(var, frozenset())

    def write(var: Any, reach: _Reach) -> None:
        if not jnp.issubdtype(getattr(var.aval, "dtype", bool), jnp.inexact):
            reach -= {_TRAINED}
        for mark in marks.get(var, ()) if _TRAINED in reach else ():
            name = mark.partition(": ")[2]
            # State that follows its own past, as a running mean of the loss does, is true state.
            if mark.startswith(_SOWN) or ("loss" in name.lower() and name not in reach):
                found.append(_Loss(name, len(found)))
                reach |= {found[-1]}
        reaches[var] = reach

    for var, reach in zip(jaxpr.invars[::-1], inputs[::-1], strict=False):  # `cond` has one more.
        write(var, reach)
    for equation in jaxpr.eqns:
        operands, primitive = list(map(read, equation.invars)), equation.primitive.name
        bodies = list(core.jaxprs_in_params(equation.params)) if primitive in _CALLS else []
        if bodies:
            each = [_follow(body, operands, found) for body in bodies]
            choice = operands[0] - {_TRAINED} if primitive == "cond" else frozenset()
            results = [choice.union(*of_output) for of_output in zip(*each, strict=True)]
        else:
            reach = frozenset().union(*operands)
            if primitive == "stop_gradient":
                reach -= {_TRAINED}
            elif _mark_of(equation).startswith(_STORED):
                reach = frozenset()
            results = [reach] * len(equation.outvars)
        for var, reach in zip(equation.outvars, results, strict=True):
            write(var, reach)
    return list(map(read, jaxpr.outvars))


def _mark_of(equation: Any) -> str:
    name = str(equation.params.get("name")) if equation.primitive.name == "name" else ""
    return name if name.startswith((_SOWN, _STORED)) else ""
