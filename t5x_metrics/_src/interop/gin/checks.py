"""Finds the mistakes in a parsed config that gin would pass over, or report late."""

import difflib
import logging
import re
from collections.abc import Callable, Collection
from typing import Any

import gin

from t5x_metrics._src.interop.gin.files import CONFIGS
from t5x_metrics._src.interop.gin.internals import MACRO, Bindings, unevaluated_bindings

_logger = logging.getLogger(__name__)
# The `train` command passes these itself, and gin lets a caller win. Each has its way to be set.
_PASSED = {
    "Trainer.model": "MODEL",
    "train.model_dir": "MODEL_DIR",
    "train.batches": "TRAIN_BATCHES",
    "train.initial_variables": "INITIAL_CHECKPOINT_PATH",
    "train.eval_batches": "EVAL_BATCHES",
    "train.inference_eval": "EVAL_FILE or MIXTURE_OR_TASK_NAME",
    "train.hparams": "macros",
}


def check_config(command: Callable[..., Any], base_file: str, flagged: Collection[str]) -> None:
    """Checks the bindings for `command`. `flagged` are the names set on the command line."""
    config = unevaluated_bindings()
    roots = [selector for _, selector in config if selector.endswith(f".{command.__name__}")]
    if not roots:
        raise ValueError(
            f"No gin file configures this command. Add --gin_file={base_file}, or a file that "
            "includes it."
        )
    _check_unused_macros(config, flagged)
    _check_overridden(config)
    if unset := [name for name in _macros_reached(config, roots[0]) if _is_unset(config, name)]:
        flags = " ".join(f"--gin.{name}=..." for name in unset)
        other_way = " EPOCHS may take the place of TRAIN_STEPS." if "TRAIN_STEPS" in unset else ""
        raise ValueError(
            f"{', '.join(unset)} must be set, in a gin file or with {flags}{other_way}"
        )


def _check_unused_macros(config: Bindings, flagged: Collection[str]) -> None:
    used = {_macro_name(reference) for reference in gin.config.iterate_references(config)} - {""}
    text = "\n".join(path.read_text() for path in CONFIGS.glob("*.gin"))
    shipped = re.findall(r"%([A-Z_]+)", text)
    defaults = re.findall(r"^(\w+) =", text, re.MULTILINE)
    for name in [scope for scope, selector in config if selector == MACRO and scope not in used]:
        close = difflib.get_close_matches(name.upper(), used, n=1, cutoff=0.8)
        if name not in shipped and (close or name in flagged):
            fix = f"Did you mean {close[0]}?" if close else f"It uses: {', '.join(sorted(used))}."
            raise ValueError(f"{name} is set, but the config has no such macro. {fix}")
        if name in flagged or name not in defaults:
            _logger.warning("%s is set, but nothing in this config uses it.", name)


def _check_overridden(config: Bindings) -> None:
    for (_, selector), bindings in config.items():
        if not selector.startswith("t5x_metrics."):
            continue
        configurable = selector.rsplit(".", 1)[-1]
        for argument in bindings:
            name = f"{configurable}.{argument}"
            is_setting = configurable == "checkpoint_model" and argument != "checkpoint"
            if is_setting and not repr(bindings[argument]).startswith("%"):
                raise ValueError(
                    f"Binding {name} has no effect on a T5. Set its macro, or bind it for the "
                    "model's class."
                )
            if name in _PASSED:
                raise ValueError(f"Binding {name} has no effect. Set {_PASSED[name]} instead.")


def _macros_reached(config: Bindings, root: str) -> list[str]:
    seen = {("", root): None}
    waiting = list(seen)
    while waiting:
        name, selector = waiting.pop()
        bound = [
            values
            for (scope, bound_selector), values in config.items()
            if bound_selector == selector and name in ("", scope)
        ]
        for reference in gin.config.iterate_references(bound):
            key = _macro_name(reference), reference.configurable.selector
            if key not in seen:
                seen[key] = None
                waiting.append(key)
    return sorted(name for name, _ in seen if name)


def _macro_name(reference: Any) -> str:
    scope, selector = reference.config_key
    return scope if selector == MACRO else ""


def _is_unset(config: Bindings, name: str) -> bool:
    bound = config.get((name, MACRO))
    return bound is None or repr(bound["value"]) == "%gin.REQUIRED"
