"""Fills `{column}` templates. Unlike `str.format`, it takes any column name and runs nothing."""

import json
import re
from collections.abc import Mapping
from typing import Any

_PARTS = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


def check_template(name: str, template: Any) -> None:
    if not isinstance(template, str) or not any(_PARTS.findall(template)):
        raise ValueError(
            f"{name} is {template!r}, which names no column. Put one in braces, like '{{text}}'."
        )


def fill(name: str, template: str, row: Mapping[str, Any]) -> str:
    """`{{` and `}}` stand for braces. Case, spaces and punctuation in a name need not match."""

    def value_of(part: re.Match[str]) -> str:
        column = part[1]
        if column is None:
            return part[0][0]
        matches = [column] if column in row else [c for c in row if _bare(c) == _bare(column)]
        if len(matches) != 1:
            raise ValueError(f"{name} names the column {column!r}, but there are {list(row)}.")
        value = row[matches[0]]
        if value is None or isinstance(value, list | dict):
            raise ValueError(
                f"{column!r} is {json.dumps(value)[:40]}; it must be text or a number."
            )
        return value if isinstance(value, str) else json.dumps(value)

    return _PARTS.sub(value_of, template)


def _bare(column: str) -> str:
    return re.sub(r"[\W_]", "", column).casefold()
