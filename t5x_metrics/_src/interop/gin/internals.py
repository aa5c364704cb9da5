"""What gin offers only through its private parts. pyproject.toml bounds its version."""

import contextlib
import inspect
from collections.abc import Callable, Collection, Iterator
from typing import IO, Any

import gin

MACRO = "gin.macro"
Bindings = dict[tuple[str, str], dict[str, Any]]  # By (scope, selector). A macro is its scope.


def unevaluated_bindings() -> Bindings:
    return gin.config._CONFIG


def unevaluated_macro(name: str) -> Any:
    """`None` if nothing binds it."""
    return unevaluated_bindings().get((name, MACRO), {}).get("value")


def unevaluated(value: Any) -> Any:
    """Follows a macro to what it is set to, and calls nothing."""
    while isinstance(value, gin.config.ConfigurableReference) and value.config_key[1] == MACRO:
        value = unevaluated_macro(value.config_key[0])
    return value


@contextlib.contextmanager
def replacing_checkpoints(functions: Collection[str], by: Callable[[str], str]) -> Iterator[None]:
    """For a while, changes the path that is bound to the `checkpoint` of these functions."""
    with contextlib.ExitStack() as stack:
        for (scope, selector), bound in unevaluated_bindings().items():
            is_ours = selector.startswith("t5x_metrics.") and selector.split(".")[-1] in functions
            path = unevaluated(bound.get("checkpoint"))
            if is_ours and not scope and path and isinstance(path, str):
                stack.callback(bound.update, checkpoint=bound["checkpoint"])
                bound["checkpoint"] = by(path)
        yield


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
