"""Describes all that a user's program can name, as a dict from each name to a short text.

A text is a signature if it starts with a bracket. Else it is a value, or empty where only the name
matters.
"""

import argparse
import ast
import contextlib
import dataclasses
import enum
import importlib
import inspect
import pathlib
import re
import sys
import textwrap
from unittest import mock

import gin.config_parser

import t5x_metrics

PACKAGE = pathlib.Path(t5x_metrics.__file__).parent
CONFIGS = PACKAGE.parent / "configs"
MODULES = ["metrics", "summaries", "training", "testing", "models", "tasks", "reports", "cli"]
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


def signature(function):
    return str(inspect.Signature(parameters(function)))


def has_public_constructor(cls):
    if issubclass(cls, enum.Enum) or getattr(cls, "_is_protocol", False):
        return False
    fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
    if fields and fields[0].name.startswith("_"):
        return False
    return cls.__init__ is not object.__init__


def attributes_set_in(class_node):
    for node in ast.walk(class_node):
        is_set = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
        if is_set and ast.unparse(node.value) == "self":
            yield node.attr


def members(cls):
    """Methods, properties, fields and the attributes of instances, inherited ones too."""
    found = {}
    for base in reversed(cls.__mro__):
        if base.__module__.partition(".")[0] in sys.stdlib_module_names:
            continue
        names = [*vars(base), *inspect.get_annotations(base)]
        if is_ours(base):
            with contextlib.suppress(OSError):  # A class that a function made has no source.
                names += attributes_set_in(ast.parse(textwrap.dedent(inspect.getsource(base))))
        for name in names:
            member = getattr(cls, name, None)
            if isinstance(member, enum.Enum):
                found[name] = f"= {member.value!r}"
            elif inspect.isfunction(member) or inspect.ismethod(member):
                found[name] = signature(member)
            else:
                found[name] = ""
    return {name: text for name, text in found.items() if not name.startswith("_")}


def describe_value(name, value):
    if not is_ours(value):
        return {name: ""}
    if not inspect.isclass(value):
        return {name: signature(value)}
    found = {name: signature(value) if has_public_constructor(value) else ""}
    found |= {f"{name}.{member}": text for member, text in members(value).items()}
    for base in value.__mro__[1:]:
        if base.__module__.startswith("clu.") or base.__name__ in t5x_metrics.__all__:
            found[f"{name} is a {base.__module__.partition('.')[0]} {base.__name__}"] = ""
    for method in ("__call__", "__enter__", "__iter__", "__len__", "__getitem__"):
        if any(method in vars(base) for base in value.__mro__ if is_ours(base)):
            found[f"{name}.{method}"] = signature(getattr(value, method))
    return found


def python_names():
    found = {f"t5x_metrics.{name}": "" for name in exported("")}
    for module in MODULES:
        for name, value in exported(module).items():
            found |= describe_value(f"{module}.{name}", value)
    return found


def demo_names():
    import seqio

    mixture = exported("tasks.demo")["MIXTURE"]
    tasks = seqio.get_mixture_or_task(mixture).tasks
    found = {f"tasks.demo has the task {task.name}": "" for task in tasks}
    return found | {"tasks.demo.MIXTURE": f"= {mixture!r}"}


def parse_module(name):
    path = PACKAGE.parent.joinpath(*name.split("."))
    file = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return ast.parse(file.read_text())


def written_signature(function_node):
    for node in ast.walk(function_node.args):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({ast.unparse(function_node.args)})"


def describe_definition(name, node):
    if isinstance(node, ast.FunctionDef):
        return {name: written_signature(node)}
    found = {name: ""}
    found |= {f"{name} is a {ast.unparse(base)}": "" for base in node.bases}
    for method in node.body:
        if not isinstance(method, ast.FunctionDef):
            continue
        if method.name == "__init__":
            found[name] = written_signature(method).replace("self, ", "", 1)
        elif not method.name.startswith("_"):
            is_property = bool(method.decorator_list)
            found[f"{name}.{method.name}"] = "" if is_property else written_signature(method)
    return found


def plugin_names():
    """Read from the source, since importing them needs T5X."""
    found = {}
    for statement in ast.walk(parse_module("t5x_metrics.t5x_plugin")):
        if isinstance(statement, ast.ImportFrom) and statement.module.startswith("t5x_metrics"):
            for alias in statement.names:
                for node in parse_module(statement.module).body:
                    if getattr(node, "name", None) == alias.name:
                        name = f"t5x_plugin.{alias.asname or alias.name}"
                        found |= describe_definition(name, node)
    return found


def command_parsers():
    """The parser of each command, taken from the one that `main` is about to use."""
    stop = mock.patch.object(
        argparse.ArgumentParser, "parse_args", autospec=True, side_effect=SystemExit
    )
    with stop as parse_args, contextlib.suppress(SystemExit):
        exported("cli")["main"](["--help"])
    parser = parse_args.call_args.args[0]
    (commands,) = (a for a in parser._actions if isinstance(a, argparse._SubParsersAction))
    return commands.choices


def flag_names():
    """A command is described as a function, whose keywords are its flags."""
    found = {}
    for command, parser in command_parsers().items():
        positional, keywords = [], []
        for action in parser._actions:
            default = Parameter.empty if action.required else action.default
            for flag in action.option_strings:
                found[f"t5x-metrics {command} {flag}"] = type(action).__name__.strip("_")
            if action.option_strings:
                keyword = action.option_strings[-1].lstrip("-").replace("-", "_")
                keywords.append(Parameter(keyword, Parameter.KEYWORD_ONLY, default=default))
            elif action.nargs in ("+", "*"):
                positional.append(Parameter(action.dest, Parameter.VAR_POSITIONAL))
            else:
                kind = Parameter.POSITIONAL_ONLY
                positional.append(Parameter(action.dest, kind, default=default))
        found[f"t5x-metrics {command}"] = str(inspect.Signature(positional + keywords))
    return found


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


def describe_gin_file(path):
    """Its macros, its settings, and what it registers, which a flag may then bind."""
    file = path.name
    found = {file: ""}
    for (selector, argument), value in gin_bindings(path).items():
        references = list(references_in(value))
        if not argument:
            found[f"{file}: {selector}"] = f"= {value!r}"
        else:
            found[f"{file} registers {selector}"] = ""
            if not references:
                found[f"{file}: {selector}.{argument}"] = f"= {value!r}"
        for reference in references:
            if reference.startswith("%"):
                found[f"{file} uses {reference}"] = ""
            else:
                found[f"{file} registers {reference.strip('@()')}"] = ""
    return found


def gin_names():
    found = {}
    for path in CONFIGS.glob("*.gin"):
        found |= describe_gin_file(path)
    return found


PARTS = {
    "python": python_names,
    "demo": demo_names,
    "plugin": plugin_names,
    "flags": flag_names,
    "gin": gin_names,
}
