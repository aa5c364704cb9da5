"""Reads what a user's program can name: the public modules' names, and the gin files' bindings."""

import dataclasses
import enum
import importlib
import inspect
import pathlib
import re

import gin.config_parser

import t5x_metrics

PACKAGE = pathlib.Path(t5x_metrics.__file__).parent
CONFIGS = PACKAGE.parent / "configs"
AT_THE_TOP = ["jobs", "metrics", "summaries", "training"]  # Their names are the package's too.
MODULES = [*AT_THE_TOP, "testing", "models", "tasks", "reports", "cli"]
Parameter = inspect.Parameter


class Source(str):
    """Text that prints without quotes."""

    __repr__ = str.__str__


def exported(module_name):
    module = importlib.import_module(f"t5x_metrics.{module_name}".rstrip("."))
    return {name: getattr(module, name) for name in module.__all__}


def is_ours(value):
    return callable(value) and getattr(value, "__module__", "").startswith("t5x_metrics")


def parameters(function):
    """Without annotations, whose spelling changes with Python and JAX, and private options."""
    found = []
    for parameter in inspect.signature(function).parameters.values():
        default = parameter.default
        if parameter.name.startswith("_") and default is not Parameter.empty:
            continue
        if type(default) is object or re.search("<factory>|<lambda>", repr(default)):
            default = Source("...")  # No caller can spell it.
        elif default is not Parameter.empty and callable(default):
            default = Source(default.__name__)
        found.append(parameter.replace(annotation=Parameter.empty, default=default))
    return found


def has_public_constructor(cls):
    if issubclass(cls, enum.Enum) or getattr(cls, "_is_protocol", False):
        return False
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    if fields and fields[0].name.startswith("_"):
        return False
    return cls.__init__ is not object.__init__


class References(gin.config_parser.ParserDelegate):
    """Leaves gin's references as text."""

    def configurable_reference(self, scoped_configurable_name, evaluate):
        return Source(f"@{scoped_configurable_name}{'()' if evaluate else ''}")

    def macro(self, macro_name):
        return Source(f"%{macro_name}")


def gin_bindings(path):
    """What a file and its includes bind, by (configurable or macro, argument)."""
    bindings = {}
    for statement in gin.config_parser.ConfigParser(path.read_text(), References()):
        if isinstance(statement, gin.config_parser.IncludeStatement):
            bindings |= gin_bindings(path.parent / pathlib.Path(statement.filename).name)
        elif isinstance(statement, gin.config_parser.BindingStatement):
            bindings[statement.selector, statement.arg_name] = statement.value
    return bindings


def references_in(value):
    if isinstance(value, Source):
        yield value
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            yield from references_in(part)
