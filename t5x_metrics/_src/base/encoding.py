"""Stores host state as strict JSON, which, unlike a pickle, runs no code when it is read."""

import base64
import json
import math
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def encode(value: Any) -> bytes:
    return json.dumps(_to_json(value), allow_nan=False).encode()


def decode(content: bytes) -> Any:
    return json.loads(content, object_hook=_from_json)


def _to_json(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic | jax.Array):
        array = np.asarray(value)
        if array.dtype.kind not in "OSU":  # Objects, bytes and text are stored as lists.
            return {"$array": [array.dtype.name, list(array.shape), _to_json(array.tobytes())]}
        value = array.tolist()
    if isinstance(value, float) and not math.isfinite(value):
        return {"$float": str(value)}
    if value is None or isinstance(value, int | float | str):
        return value
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, list):
        return [_to_json(part) for part in value]
    if isinstance(value, tuple):
        return {"$tuple": _to_json(list(value))}
    if not isinstance(value, Mapping):
        raise TypeError(
            f"`get_state` returned a {type(value).__name__}, which a checkpoint cannot store. "
            "Use numbers, strings, bytes, arrays, lists, tuples and dicts."
        )
    if all(isinstance(key, str) and not key.startswith("$") for key in value):
        return {key: _to_json(part) for key, part in value.items()}
    return {"$dict": _to_json([list(item) for item in value.items()])}


def _from_json(value: dict[str, Any]) -> Any:
    match value:
        case {"$array": [dtype, shape, data]}:
            array = np.frombuffer(data, jnp.dtype(dtype)).reshape(shape).copy()
            return array[()]  # A NumPy scalar, if it has no axes.
        case {"$float": name}:
            return float(name)
        case {"$bytes": text}:
            return base64.b64decode(text)
        case {"$tuple": parts}:
            return tuple(parts)
        case {"$dict": items}:
            return dict(items)
    return value
