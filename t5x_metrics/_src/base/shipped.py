"""The gin files that come with the package. They say which macros the product defines."""

import ast
import pathlib
import re
from typing import Any

_PACKAGE = pathlib.Path(__file__).parents[2]
# A wheel has the gin files inside the package, and a checkout beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def shipped_macros(file: str = "*.gin") -> set[str]:
    """Those that these files, and the ones that they include, set or use."""
    macros = set()
    for path in CONFIGS.glob(file):
        text = path.read_text()
        macros |= set(re.findall(r"(?:^|%)([A-Z][A-Z_0-9]+)\b", text, re.MULTILINE))
        for included in re.findall(r"^include '.*/(.*)'", text, re.MULTILINE):
            macros |= shipped_macros(included)
    return macros


def shipped_defaults(file: str = "*.gin") -> dict[str, Any]:
    """The macros that these files themselves set to a plain value."""
    text = "\n".join(path.read_text() for path in CONFIGS.glob(file))
    found = re.findall(r"^([A-Z_0-9]+) = ([^@%].*)$", text, re.MULTILINE)
    return {name: ast.literal_eval(value) for name, value in found}
