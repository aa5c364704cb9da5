"""The weights that an optimiser means to be used, where it takes its gradients at others.

A live state and a checkpoint name their arrays alike, as `params/w` and `opt_state/0/z/w`, so this
serves both. A state of optax's is known by all of the fields that its class stores.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from typing import Any, NamedTuple

_PARAMS, _OPT_STATE = "params/", "opt_state/"


class _Kind(NamedTuple):
    scalars: tuple[str, ...]
    copy: str  # The field that is shaped like the parameters.
    weight: Callable[..., Any]  # From a parameter, its copy and the first scalar.


def _schedule_free(trained: Any, z: Any, b1: Any) -> Any:
    return (trained - (1 - b1) * z) / b1


def _sharpness_aware(trained: Any, cache: Any, steps_since_sync: Any) -> Any:
    """Between two of its own steps, SAM has moved the parameters uphill."""
    return (steps_since_sync == 0) * trained + (steps_since_sync != 0) * cache


_KINDS = (
    _Kind(("b1", "weight_sum", "step_count", "max_lr"), "z", _schedule_free),
    _Kind(("steps_since_sync",), "cache", _sharpness_aware),
)


def optimizer_arrays(names: Collection[str]) -> set[str]:
    """Those of a state's arrays that `optimizer_weights` needs besides the parameters."""
    return {name for _, _, *needed in _recipes(names) for name in needed}


def optimizer_weights(arrays: Mapping[str, Any]) -> dict[str, Any]:
    """Takes a state's arrays by name, and returns those parameters that are to be replaced."""
    weights: dict[str, Any] = {}
    for kind, name, copy, scalar, *_ in _recipes(arrays):
        trained = weights.get(name, arrays[name])
        weights[name] = kind.weight(trained, arrays[copy], arrays[scalar]).astype(trained.dtype)
    return weights


def _recipes(names: Collection[str]) -> Iterator[tuple[Any, ...]]:
    """Yields a kind, and the names of a parameter, its copy and the scalars. Outer states first."""
    params = [name for name in names if name.startswith(_PARAMS)]
    for first in sorted(names, key=len):
        state, _, field = first.rpartition("/")
        for kind in _KINDS:
            scalars = [f"{state}/{scalar}" for scalar in kind.scalars]
            is_first = first.startswith(_OPT_STATE) and field == kind.scalars[0]
            if is_first and all(scalar in names for scalar in scalars):
                for name in params:
                    if (copy := f"{state}/{kind.copy}/{name.removeprefix(_PARAMS)}") in names:
                        yield kind, name, copy, *scalars
