"""Settles what the macros of a run's length and optimiser mean in a parsed config."""

import logging

import gin

from t5x_metrics._src.interop.gin.internals import (
    MACRO,
    Bindings,
    unevaluated_bindings,
    unevaluated_macro,
)

_logger = logging.getLogger(__name__)
# Users give these names to macros of their own, as for `optax.adamw.weight_decay`.
_COMMON_NAMES = ("EPOCHS", "WARMUP_STEPS", "LR_SCHEDULE", "WEIGHT_DECAY")


def settle_training_macros() -> None:
    """Lets EPOCHS stand for TRAIN_STEPS, and leaves a macro to the user's own binding of it."""
    config = unevaluated_bindings()
    names = [name for name in _COMMON_NAMES if _has_value(name)]
    if "EPOCHS" in names and not _has_value("TRAIN_STEPS"):
        gin.parse_config("TRAIN_STEPS = None")
        names.remove("EPOCHS")
    for name in names:
        _leave_to_own_binding(config, name)


def _has_value(macro: str) -> bool:
    return repr(unevaluated_macro(macro)) not in ("None", "%gin.REQUIRED")


def _leave_to_own_binding(config: Bindings, macro: str) -> None:
    shipped, own = [], []
    for (scope, selector), values in config.items():
        for argument, value in values.items():
            if f"%{macro}" not in map(repr, gin.config.iterate_references(value)):
                continue
            if selector.startswith("t5x_metrics.") and argument == macro.lower():
                shipped.append(values)
            else:
                own.append(scope if selector == MACRO else f"{selector}.{argument}")
    if shipped and own:
        _logger.info("%s is bound to %s, and sets nothing else.", macro, ", ".join(own))
        for values in shipped:
            values[macro.lower()] = None
