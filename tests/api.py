"""Lists the public interface. `python -m tests.api` rewrites docs/api.md and the pinned list."""

import argparse
import dataclasses
import enum
import importlib
import inspect
import re

from t5x_metrics._src.cli.main import _parser
from tests.processes import ROOT

PINNED, REFERENCE = ROOT / "tests/fixtures/api.txt", ROOT / "docs/api.md"
FOLDERS = ["metrics", "summaries", "training", "testing", "models", "tasks", "reports", "cli"]
INTRODUCTION = """# API reference

These names keep working in every later release. Whatever starts with an underscore is private.
The names of `metrics`, `summaries` and `training` also import from `t5x_metrics` itself.
`help(name)` shows an example for each. [Configuration](configuration.md) has the flags and macros,
and [With T5X itself](t5x.md) has `t5x_plugin.Trainer` and `t5x_plugin.adapt_model`.

`python -m tests.api` writes this page from the docstrings.
"""


class Shown(str):
    __repr__ = str.__str__


def signature(function):
    """Without annotations, whose spelling changes with Python and JAX."""

    def plain(parameter):
        default = parameter.default
        if type(default) is object:
            default = Shown("...")
        elif default is not parameter.empty and callable(default):
            default = Shown(default.__name__)
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    public = [p for p in parameters if not re.fullmatch(r"self|cls|_(?!args)\w+", p.name)]
    return str(inspect.Signature(list(map(plain, public))))


def members(cls):
    """The public methods and properties that this class itself defines."""
    for name, member in vars(cls).items():
        if name.startswith("_") or name == "replace":  # Flax adds that one.
            continue
        if isinstance(member, enum.Enum | property) or hasattr(member, "attrname"):
            yield name, None if isinstance(member, enum.Enum) else member.__doc__
        elif inspect.isroutine(getattr(cls, name, None)):
            yield name + signature(getattr(cls, name)), getattr(cls, name).__doc__


def describe(name, value):
    if not callable(value) or not getattr(value, "__module__", "").startswith("t5x_metrics"):
        return name
    is_class = inspect.isclass(value)
    is_opaque = is_class and (
        issubclass(value, enum.Enum)
        or getattr(value, "_is_protocol", False)
        or value.__init__ is object.__init__
        or (dataclasses.is_dataclass(value) and dataclasses.fields(value)[:1] and _hidden(value))
    )
    return name if is_opaque else name + signature(value)


def _hidden(cls):
    return dataclasses.fields(cls)[0].name.startswith("_")


def exported(folder):
    module = importlib.import_module(f"t5x_metrics.{folder}".rstrip("."))
    return {name: getattr(module, name) for name in module.__all__}


def pinned_lines():
    lines = [f"t5x_metrics.{name}" for name in exported("")]
    for folder in FOLDERS:
        for name, value in exported(folder).items():
            lines.append(f"{folder}.{describe(name, value)}")
            if inspect.isclass(value) and not hasattr(value, "__origin__"):
                lines += [f"{folder}.{name}.{member}" for member, _ in members(value)]
    (commands,) = (a for a in _parser()._actions if isinstance(a, argparse._SubParsersAction))
    for name, command in commands.choices.items():
        lines += [f"{name} {(a.option_strings or [a.dest])[-1]}" for a in command._actions]
    for path in ROOT.glob("configs/*.gin"):
        lines.append(path.name)
        text = re.sub(r" *#.*", "", path.read_text())
        lines += [f"{path.name}: {m}" for m in re.findall(r"^[A-Z_]+ = .*", text, re.MULTILINE)]
        lines += [f"{path.name}: {macro}" for macro in re.findall(r"%[A-Z_]+", text)]
    return sorted(set(lines))


def reference():
    parts = [INTRODUCTION]
    for folder in FOLDERS:
        parts.append(f"## t5x_metrics.{folder}\n")
        for name, value in exported(folder).items():
            if name in ("MetricsMap", "Scalar"):
                parts.append(f"### {name}\n\nA type alias, as in T5X.\n")
                continue
            text = inspect.cleandoc(value.__doc__).partition(">>>")[0].strip()
            text = re.sub(r"^  (\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
            text = re.sub(r"^(Args|Attributes):$", r"\1:\n", text, flags=re.MULTILINE)
            parts.append(f"### {name}\n\n`{describe(name, value)}`\n\n{text}\n")
            listed = [
                f"- `.{member}`" + (f": {doc.splitlines()[0]}" if doc else "")
                for member, doc in (members(value) if inspect.isclass(value) else [])
            ]
            parts += ["\n".join(["Members:", "", *listed, ""])] if listed else []
    return "\n".join(parts)


if __name__ == "__main__":
    PINNED.write_text("\n".join(pinned_lines()) + "\n")
    REFERENCE.write_text(reference())
