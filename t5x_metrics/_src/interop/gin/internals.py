"""What gin offers only through its private parts. pyproject.toml bounds its version."""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import IO, Any

import gin

MACRO = "gin.macro"
Bindings = dict[tuple[str, str], dict[str, Any]]  # By (scope, selector). A macro is its scope.


def unevaluated_bindings() -> Bindings:
    return gin.config._CONFIG


def unevaluated_macro(name: str) -> Any:
    """`None` if nothing binds it."""
    return unevaluated_bindings().get((name, MACRO), {}).get("value")


def remove_macro(name: str) -> None:
    del gin.config._CONFIG[name, MACRO]


def parameters_of(selector: str) -> list[str]:
    return list(inspect.signature(gin.config._REGISTRY.get_match(selector).wrapped).parameters)


@contextlib.contextmanager
def reading_files_with(open_file: Callable[[str], IO[str]]) -> Iterator[None]:
    """Puts `open_file` in the place of all gin's readers."""
    readers = gin.config._FILE_READERS
    before = list(readers)
    readers[:] = [(open_file, lambda name: True)]
    try:
        yield
    finally:
        readers[:] = before
