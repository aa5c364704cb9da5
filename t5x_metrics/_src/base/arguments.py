"""Checks on settings, worded for users of both Python and gin."""

import math
import numbers
import re
from typing import Any


def require_count(name: str, value: Any, least: int = 1) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")


def require_number(name: str, value: Any, below: float = math.inf) -> None:
    if not isinstance(value, numbers.Real) or not 0 <= float(value) < below:
        limit = "" if below == math.inf else f" and below {below:g}"
        raise ValueError(f"`{name}` must be a number, at least 0{limit}, not {value!r}.")


def require_pattern(name: str, value: Any) -> None:
    if not isinstance(value, str):
        raise TypeError(f"`{name}` must be a regular expression, such as 'a|b', not {value!r}.")
    try:
        re.compile(value)
    except re.error as error:
        raise ValueError(f"`{name}` is no regular expression: {value!r} has {error}.") from None


def require_instance(name: str, value: Any, cls: type) -> None:
    if not isinstance(value, cls):
        raise TypeError(
            f"`{name}` must be a {cls.__name__} object, not {value!r}. "
            f"In gin, write `@{cls.__name__}()`, with the `@` and the brackets."
        )
