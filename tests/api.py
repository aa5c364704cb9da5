"""Writes docs/api.md from the docstrings: run `python -m tests.api`."""

import enum
import functools
import inspect
import re

from tests.compatibility import interface
from tests.processes import ROOT

REFERENCE = ROOT / "docs/api.md"
INTRODUCTION = """# API reference

These names keep working in every later release, as do a class's fields and inherited members.
Whatever this page does not list is private, with or without an underscore, and so is all of
`t5x_metrics._src`. The names of `metrics`, `summaries` and `training` also import from
`t5x_metrics` itself. `help(name)` shows an example for each.

Three more pages list public names: [Configuration](configuration.md) has the flags and macros,
[T5 and seqio tasks](tasks.md#the-demo) has `tasks.demo`, and [With T5X itself](t5x.md) has
`t5x_plugin.Trainer` and `t5x_plugin.adapt_model`.

`python -m tests.api` writes this page from the docstrings.
"""


def signature(function):
    parameters = interface.parameters(function)
    shown = [parameter for parameter in parameters if parameter.name not in ("self", "cls")]
    return str(inspect.Signature(shown))


def members(cls):
    """The public methods and properties that this class itself defines, with their docstrings."""
    for name, member in vars(cls).items():
        if name.startswith("_") or name == "replace":  # Flax adds that one.
            continue
        if isinstance(member, enum.Enum):
            yield name, None
        elif isinstance(member, property | functools.cached_property):
            yield name, member.__doc__
        elif inspect.isroutine(getattr(cls, name, None)):
            yield name + signature(getattr(cls, name)), getattr(cls, name).__doc__


def heading(name, value):
    if inspect.isclass(value) and not interface.has_public_constructor(value):
        return name
    return name + signature(value) if interface.is_ours(value) else name


def entry(name, value):
    if name in ("MetricsMap", "Scalar"):
        return f"### {name}\n\nA type alias, as in T5X.\n"
    text = inspect.cleandoc(value.__doc__).partition(">>>")[0].strip()
    text = re.sub(r"^  (\w+): ", r"- `\1`: ", text, flags=re.MULTILINE)
    text = re.sub(r"^(Args|Attributes):$", r"\1:\n", text, flags=re.MULTILINE)
    lines = [f"### {name}", "", f"`{heading(name, value)}`", "", text, ""]
    listed = list(members(value)) if inspect.isclass(value) else []
    if listed:
        lines += ["Members:", ""]
        for member, doc in listed:
            lines.append(f"- `.{member}`: {doc.splitlines()[0]}" if doc else f"- `.{member}`")
        lines.append("")
    return "\n".join(lines)


def reference():
    parts = [INTRODUCTION]
    for module in interface.MODULES:
        parts.append(f"## t5x_metrics.{module}\n")
        parts += [entry(name, value) for name, value in interface.exported(module).items()]
    return "\n".join(parts)


if __name__ == "__main__":
    REFERENCE.write_text(reference())
