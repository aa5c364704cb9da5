"""Reads what the user's gin files bind for T5X, so that they need no change."""

import copy
import sys
from collections.abc import Iterator
from typing import Any

import gin
import t5x.trainer

from t5x_metrics._src.loop.hooks import Hook, acts_on_steps


def stock_trainer_arguments(ours: type) -> dict[str, Any]:
    """gin does not pass a class's bindings on to its subclasses."""
    for cls in _subclasses(t5x.trainer.BaseTrainer):
        if cls is not t5x.trainer.Trainer and not issubclass(cls, ours) and _bindings(cls):
            raise ValueError(
                f"The config uses {cls.__name__}, which t5x_plugin.gin would replace by a trainer "
                "with T5X's standard step. Leave the plugin out, or subclass `t5x_plugin.Trainer`."
            )
    return copy.deepcopy(_bindings(t5x.trainer.Trainer))  # Copying is what evaluates them.


def hooks_of_the_step() -> list[Hook]:
    """Builds the bound hooks that act on steps, which T5X never shows to its trainer."""
    actions = _bindings(getattr(sys.modules["__main__"], "train", None)).get("actions")
    return list(_step_hooks(actions))


def _step_hooks(value: Any) -> Iterator[Hook]:
    for reference in gin.config.iterate_references(value):
        target = reference.configurable.wrapped
        if reference.configurable.selector == "gin.macro":
            yield from _step_hooks(gin.query_parameter(repr(reference)))
        elif isinstance(target, type) and acts_on_steps(target):
            yield copy.deepcopy(reference)


def _bindings(configurable: Any) -> dict[str, Any]:
    try:
        return gin.get_bindings(configurable, resolve_references=False) if configurable else {}
    except ValueError:  # No gin file mentions it.
        return {}


def _subclasses(cls: Any) -> Iterator[type]:
    for subclass in cls.__subclasses__():
        if subclass.__name__ != cls.__name__:  # Else it is gin's wrapper.
            yield subclass
        yield from _subclasses(subclass)
