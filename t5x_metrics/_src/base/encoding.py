"""Stores host state as strict JSON, which, unlike a pickle, runs no code when it is read."""

import base64
import json
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

_MOST_BYTES_INLINE = 4096
Arrays = dict[str, np.ndarray]


def encode(value: Any) -> bytes:
    return json.dumps(to_json(value), allow_nan=False).encode()


def decode(content: bytes) -> Any:
    return from_json(json.loads(content))


def to_json(value: Any, large_arrays: Arrays | None = None) -> Any:
    """Returns what `json` can write. Large arrays are copied to `large_arrays`, if it is given."""
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(value)
        if array.dtype.kind not in "OSU":  # Objects, bytes and text are stored as lists.
            return _array_to_json(array, large_arrays)
        value = array.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, list):
        return [to_json(part, large_arrays) for part in value]
    if isinstance(value, tuple):
        return {"$tuple": to_json(list(value), large_arrays)}
    if not isinstance(value, Mapping):
        raise TypeError(
            f"`get_state` returned a {type(value).__name__}, which a checkpoint cannot store. "
            "Use numbers, strings, bytes, arrays, lists, tuples and dicts."
        )
    if all(isinstance(key, str) and not key.startswith("$") for key in value):
        return {key: to_json(part, large_arrays) for key, part in value.items()}
    return {"$dict": to_json([list(item) for item in value.items()], large_arrays)}


def from_json(value: Any, large_arrays: Mapping[str, np.ndarray] | None = None) -> Any:
    if isinstance(value, list):
        return [from_json(part, large_arrays) for part in value]
    if not isinstance(value, dict):
        return value
    parts = {key: from_json(part, large_arrays) for key, part in value.items()}
    match parts:
        case {"$array": [dtype, shape, data]}:
            array = np.frombuffer(data, jnp.dtype(dtype)).reshape(shape).copy()
            return array[()]  # A NumPy scalar, if it has no axes.
        case {"$large_array": [dtype, name]} if large_arrays is not None:
            return large_arrays[name].view(jnp.dtype(dtype))  # NumPy's files know no bfloat16.
        case {"$float": name}:
            return float(name)
        case {"$bytes": text}:
            return base64.b64decode(text)
        case {"$tuple": items}:
            return tuple(items)
        case {"$dict": items}:
            return dict(items)
    return parts


def _array_to_json(array: np.ndarray, large_arrays: Arrays | None) -> dict[str, Any]:
    if large_arrays is None or array.nbytes <= _MOST_BYTES_INLINE:
        return {"$array": [array.dtype.name, list(array.shape), to_json(array.tobytes())]}
    name = str(len(large_arrays))
    large_arrays[name] = array.copy()
    return {"$large_array": [array.dtype.name, name]}
