"""Metric classes that are made from others, as by `with_k`, and how they are pickled.

Pickle finds a class by its name, and these have none in any module. So each is stored as the call
that made it. That call is cached, so that loading gives the very class that the process has.
"""

import abc
import copyreg
import functools
from collections.abc import Callable, Mapping
from typing import Any

Recipe = tuple[Callable[..., Any], tuple[Any, ...]]  # A function and its arguments.
_RECIPES: dict[type, Recipe] = {}


class _Derived(abc.ABCMeta):
    """Pickle lets only a metaclass say how a class is stored. This one does nothing else."""


def _reduce(cls: type) -> Recipe | str:
    return _RECIPES.get(cls, cls.__qualname__)  # A user's subclass goes by its name.


copyreg.pickle(_Derived, _reduce)


def derive(cls: Any, name: str, attributes: Mapping[str, Any], recipe: Recipe) -> Any:
    """Returns a new subclass of `cls`, which is pickled as `recipe`."""
    metaclass = _Derived if issubclass(_Derived, type(cls)) else type(cls)
    subclass = metaclass(name, (cls,), {"__module__": cls.__module__, **attributes})
    _RECIPES[subclass] = recipe
    return subclass


def underived(cls: type) -> type:
    """The class that someone wrote, from which `cls` was made."""
    return next(base for base in cls.__mro__ if base not in _RECIPES)


def variant(cls: Any, **settings: Any) -> Any:
    """Returns the one subclass of `cls` that has these class attributes."""
    return _variant(cls, tuple(settings.items()))


@functools.cache
def _variant(cls: Any, settings: tuple[tuple[str, Any], ...]) -> Any:
    # In the name, because the Accumulator tells metrics apart by it.
    shown = ", ".join(
        f"{name.lstrip('_')}={getattr(value, '__name__', value)}" for name, value in settings
    )
    return derive(cls, f"{cls.__name__}({shown})", dict(settings), (_variant, (cls, settings)))
