"""What a run from Python records of how it was made, under the names of the macros."""

import ast
import dataclasses
import enum
import functools
import inspect
import os
from collections.abc import Mapping
from typing import Any

from t5x_metrics._src.loop.learner import Learner
from t5x_metrics._src.runs.config import bindings_of

_HEADER = "# The arguments of a run from Python. They are a record, and do not repeat it.\n"
_MACROS = {"seed": "RANDOM_SEED", "initial_variables": "INITIAL_CHECKPOINT_PATH"}
_NOT_RECORDED = {
    *("trainer", "partitioner", "batches", "eval_batches", "inference_eval"),
    *("model_dir", "writers", "hparams"),
}


def record_of_run(learner: Learner, arguments: Mapping[str, Any], others: Mapping[str, Any]) -> str:
    """Takes the arguments of `train`, and other settings by the names to record them under."""
    given = {**learner.arguments, **arguments}
    if not isinstance(given["initial_variables"], str | os.PathLike):
        given["initial_variables"] = None
    macros = {
        _MACROS.get(name, name.upper()): value
        for name, value in given.items()
        if name not in _NOT_RECORDED
    }
    macros["NUM_PARTITIONS"] = learner.partitioner.mesh.shape["model"]
    for name, value in getattr(learner.model.model, "__dict__", {}).items():
        is_setting = isinstance(value, int | float | str) or dataclasses.is_dataclass(value)
        if is_setting and not name.startswith("_"):
            macros[f"model.{name}"] = value
    macros.update({str(name): value for name, value in others.items()})
    return as_text(macros)


def as_text(arguments: Mapping[str, object]) -> str:
    """A line for each, as gin prints a macro. It is the same at each launch."""
    lines = [f"{name} = {_spelled(value)}\n" for name, value in sorted(arguments.items())]
    return _HEADER + "".join(lines)


def hyperparameters_of(config: str) -> dict[str, Any]:
    """The macros that are set, as hyperparameters."""
    macros: dict[str, Any] = {}
    for name, text in bindings_of(config).items():
        if "." in name or text == "None":
            continue
        macros[name] = _as_hyperparameter(text)
    return macros


def _as_hyperparameter(text: str) -> Any:
    """A number, a truth value or a string as itself, and anything else as it is written."""
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):  # A reference, such as `@optax.adamw`.
        return text
    return value if isinstance(value, int | float | str) else text


def _spelled(value: Any) -> str:
    """An object is its class, since its `repr` may hold an address or all its data."""
    if isinstance(value, enum.Enum):
        value = value.name
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if isinstance(value, str):
        return repr(str(value))
    if value is None or isinstance(value, int | float) or getattr(value, "shape", None) == ():
        return str(value)
    if inspect.isroutine(value) or inspect.isclass(value):
        name = str(getattr(value, "__qualname__", type(value).__name__))
        return f"@{name.partition('.<')[0]}"
    if isinstance(value, functools.partial):
        return _call(_spelled(value.func), value.keywords)
    if type(value) in (list, tuple):
        return f"[{', '.join(map(_spelled, value))}]"
    if isinstance(value, Mapping):
        items = (f"{_spelled(key)}: {_spelled(part)}" for key, part in value.items())
        return f"{{{', '.join(items)}}}"
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    settings = {field.name: getattr(value, field.name, None) for field in fields}
    plain = {name: x for name, x in settings.items() if isinstance(x, int | float | str)}
    return _call(f"@{type(value).__name__}", plain)


def _call(name: str, keywords: Mapping[str, Any]) -> str:
    return f"{name}({', '.join(f'{key}={_spelled(x)}' for key, x in keywords.items())})"
