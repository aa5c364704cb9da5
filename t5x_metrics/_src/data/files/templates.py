"""Fills `{column}` templates. Unlike `str.format`, it takes any column name and runs nothing."""

import functools
import re
import unicodedata
from collections.abc import Collection, Mapping
from typing import Any

_PARTS = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


class Template:
    """Text with column names in braces. `{{` and `}}` stand for braces."""

    def __init__(self, name: str, text: Any) -> None:
        if not isinstance(text, str) or not any(_PARTS.findall(text)):
            raise ValueError(
                f"{name} is {text!r}, which names no column. Put one in braces, like '{{text}}'."
            )
        self._text = text
        self.columns = [part[1] for part in _PARTS.finditer(text) if part[1] is not None]

    def fill(self, row: Mapping[str, str]) -> str:
        return _PARTS.sub(lambda part: part[0][0] if part[1] is None else row[part[1]], self._text)


def matches(name: str, columns: Collection[str]) -> list[str]:
    """The columns that `name` may mean. Case, spaces and punctuation count only to break a tie."""
    exact = [column for column in columns if column == name]
    return exact or [column for column in columns if bare(column) == bare(name)]


def find_column(name: str, columns: Collection[str], advice: str = "") -> str:
    found = matches(name, columns)
    if len(found) > 1:
        raise ValueError(f"two columns are named {name!r}: {found}. Rename one.")
    if not found:
        raise ValueError(
            f"a template names the column {name!r}, but there are {[c[:40] for c in columns][:40]}."
            f" Name these in INPUT_TEMPLATE and TARGET_TEMPLATE.{advice}"
        )
    return found[0]


@functools.lru_cache(maxsize=1024)  # Each line of a JSONL file names its columns again.
def bare(column: str) -> str:
    column = unicodedata.normalize("NFKC", column).casefold()
    return re.sub(r"[\W_]", "", column) or column


def without_columns(template: str) -> str:
    return _PARTS.sub(lambda part: part[0] if part[1] is None else "{}", template)
