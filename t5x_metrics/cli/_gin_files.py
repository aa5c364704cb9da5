"""Finds gin files, and parses them with the command line's bindings."""

import ast
import os
import pathlib
import re
import sys
from collections.abc import Sequence
from typing import Any

import gin

_PACKAGE = pathlib.Path(__file__).parent.parent
# A wheel has the gin files inside the package, and a checkout beside it.
CONFIGS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_SHIPPED_PREFIX = "t5x_metrics/configs/"
_TEXT_MACRO = re.compile(r"[A-Z_]+_(DIR|PATH|FILE|TEMPLATE|NAME|SPLIT)")


def parse(files: Sequence[str], search_paths: Sequence[str], bindings: Sequence[str]) -> None:
    """Parses `files`, then `bindings`. Python modules are found where gin files are."""
    folders = ["", *search_paths]
    beside = [os.path.dirname(found) for name in files if (found := _locate(name, folders))]
    folders += [folder for folder in beside if folder != str(CONFIGS)]
    for folder in dict.fromkeys(folders):
        gin.add_config_file_search_path(folder)
        sys.path.append(os.path.abspath(folder))
    gin.add_config_file_search_path(str(CONFIGS))
    # Shipped files include each other by this prefix, which no file of the user's can shadow.
    gin.config.register_file_reader(_open_shipped, _is_shipped)
    for name in files:
        try:
            gin.parse_config_file(name)
        except RecursionError:
            raise ValueError(
                f"{name} includes itself. To include the shipped file of that name, write "
                f"`include '{_SHIPPED_PREFIX}{os.path.basename(name)}'`."
            ) from None
        except OSError as error:
            if not (missing := re.match(r"Unable to open file: (.*?)\. Searched", str(error))):
                raise
            shipped = ", ".join(sorted(path.name for path in CONFIGS.glob("*.gin")))
            raise FileNotFoundError(
                f"There is no gin file {missing[1]}. Check the path and --gin_search_paths. "
                f"The shipped files are: {shipped}."
            ) from error
    for binding in bindings:
        _parse_binding(binding)


def flag_to_binding(name: str, value: str) -> str:
    """Turns `--gin.NAME=value` into a binding, quoting a value that is plain text."""
    if value.startswith(("@", "%")) or value == "None":
        return f"{name} = {value}"
    if _TEXT_MACRO.fullmatch(name):
        return f"{name} = {value if isinstance(_literal(value), str) else repr(value)}"
    if re.fullmatch(r"[\w./]+\(\)", value):
        raise ValueError(f"--gin.{name}={value} lacks its `@`. Write --gin.{name}='@{value}'.")
    if value in ("true", "false"):  # As text, both would count as true.
        return f"{name} = {value.title()}"
    is_gin = _literal(value) is not None or value.startswith(("[", "{", "("))
    return f"{name} = {value if is_gin else repr(value)}"


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError):
        return None


def _parse_binding(binding: str) -> None:
    """Takes a short name that gin knows already, or any name that the files' imports reach."""
    try:
        gin.parse_config(binding)
    except ValueError as error:
        imports = re.findall(r"^(?:from|import) .*", gin.config_str(), re.MULTILINE)
        if not re.match("No configurable matching|No configurable .* found", str(error)):
            raise
        try:
            gin.parse_config([*imports, binding])
        except NameError:
            raise ValueError(
                f"The binding `{binding}` names something that no gin file uses or imports. "
                "Check its spelling, and give its module too, as in `training.Trainer`."
            ) from error


def _locate(name: str, folders: Sequence[str]) -> str | None:
    paths = (os.path.join(folder, name) for folder in folders)
    return next(filter(os.path.isfile, paths), None)


def _is_shipped(name: str) -> bool:
    return name.startswith(_SHIPPED_PREFIX) and (CONFIGS / name[len(_SHIPPED_PREFIX) :]).is_file()


def _open_shipped(name: str) -> Any:
    return (CONFIGS / name.removeprefix(_SHIPPED_PREFIX)).open()
