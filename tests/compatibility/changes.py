"""Finds the changes of an interface that would break a program written against it."""

import ast
from inspect import Parameter

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)
VARIABLE = {Parameter.VAR_POSITIONAL: "*args", Parameter.VAR_KEYWORD: "**kwargs"}


def breaking_changes(released, current):
    """Takes two descriptions from `interface.py`, and says by name what is wrong."""
    problems = {}
    for name, then in released.items():
        now = current.get(name)
        if now is None:
            problems[name] = "is gone"
        elif then.startswith("(") and now.startswith("("):
            if found := list(signature_changes(parse(then), parse(now))):
                problems[name] = "; ".join(found)
        elif then and now != then:
            problems[name] = f"was `{then}`, and is `{now}`"
        elif not then and now.startswith("(self"):
            problems[name] = "was an attribute, and is a method"
    return problems


def parse(signature):
    """Returns the parameters, with each default as its source text."""
    args = ast.parse(f"def function{signature}: pass").body[0].args
    kinds = [Parameter.POSITIONAL_ONLY] * len(args.posonlyargs)
    kinds += [Parameter.POSITIONAL_OR_KEYWORD] * len(args.args)
    defaults = [None] * (len(kinds) - len(args.defaults)) + args.defaults
    kinds += [Parameter.KEYWORD_ONLY] * len(args.kwonlyargs)
    defaults += args.kw_defaults
    nodes = args.posonlyargs + args.args + args.kwonlyargs
    parameters = [
        Parameter(node.arg, kind, default=ast.unparse(default) if default else Parameter.empty)
        for node, kind, default in zip(nodes, kinds, defaults, strict=True)
    ]
    if args.vararg:
        parameters.append(Parameter(args.vararg.arg, Parameter.VAR_POSITIONAL))
    if args.kwarg:
        parameters.append(Parameter(args.kwarg.arg, Parameter.VAR_KEYWORD))
    return parameters


def signature_changes(old, new):
    by_position = [parameter for parameter in new if parameter.kind in POSITIONAL]
    by_name = {parameter.name: parameter for parameter in new if parameter.kind in NAMED}
    kept = set()
    for position, parameter in enumerate(old):
        name = parameter.name
        if parameter.kind in VARIABLE:
            if not any(other.kind is parameter.kind for other in new):
                yield f"{VARIABLE[parameter.kind]} is gone"
            continue
        in_its_place = by_position[position] if position < len(by_position) else None
        successor = by_name.get(name) if parameter.kind in NAMED else in_its_place
        if successor is None:
            yield f"`{name}` is gone"
            continue
        kept.add(successor.name)
        if parameter.kind in POSITIONAL and successor is not in_its_place:
            yield f"`{name}` has moved"
        if parameter.default == "...":  # A placeholder, which any other default may replace.
            if successor.default is Parameter.empty:
                yield f"`{name}` is now required"
        elif parameter.default not in (Parameter.empty, successor.default):
            yield f"`{name}` no longer defaults to {parameter.default}"

    took_more_positions = any(parameter.kind is Parameter.VAR_POSITIONAL for parameter in old)
    if took_more_positions and len(by_position) > sum(p.kind in POSITIONAL for p in old):
        yield "*args has moved"
    for parameter in new:
        is_required = parameter.default is Parameter.empty and parameter.kind not in VARIABLE
        if is_required and parameter.name not in kept:
            yield f"`{parameter.name}` is new and required"
