"""The config that a run's folder holds."""

import re
from typing import NamedTuple

from etils import epath

CONFIG = "config.gin"
ARGUMENTS = "arguments.txt"  # Of a run that gin did not configure, in the same form.


def stored_bindings(folder: epath.Path) -> dict[str, str]:
    for path in (folder / CONFIG, folder / ARGUMENTS):
        if path.exists() and (bindings := bindings_of(path.read_bytes().decode(errors="replace"))):
            return bindings
    return {}


def bindings_of(config: str) -> dict[str, str]:
    """Each binding's text, in a config as gin prints it."""
    one_per_line = re.sub(r" ?\\?\n +", " ", config)
    return dict(re.findall(r"^([\w./]+) = (.*)$", one_per_line, re.MULTILINE))


class ConfigChanges(NamedTuple):
    """A release adds a setting as a macro and a binding to it, so those are listed apart."""

    changed: list[str]
    new_macros: list[str]


def compare_configs(before: str, now: str) -> ConfigChanges:
    old, new = bindings_of(before), bindings_of(now)
    new_macros = [key for key in new if key not in old and "." not in key]
    references = {f"%{macro}" for macro in new_macros}
    new_uses = [key for key in new if key not in old and new[key] in references]
    changed = [
        f"  {key}: {old.get(key, 'unset')} -> {new.get(key, 'unset')}"
        for key in dict.fromkeys([*old, *new])
        if old.get(key) != new.get(key) and key not in new_macros and key not in new_uses
    ]
    return ConfigChanges(changed, [f"{macro} = {new[macro]}" for macro in new_macros])
