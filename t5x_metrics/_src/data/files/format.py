"""What a file format is, and the limits on a row of any. `tables.FORMATS` lists them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

Record = tuple[int, Mapping[str, Any]]  # Where it starts, from 1, and its values by column.
ROW_LIMIT = 1_000_000  # Characters.
DEPTH_LIMIT = 100  # Lists and objects inside each other.
TOO_LONG = f"the row is longer than the limit of {ROW_LIMIT:,} characters."
TOO_DEEP = f"lists and objects are nested deeper than the limit of {DEPTH_LIMIT}. Flatten them."
# JSON may spell one character in 12 bytes, as `\ud83d\ude00`.
_LONGEST_JSON_ROW = 12 * ROW_LIMIT
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_IS_MARK = np.isin(np.arange(256), list(b'[]{},:"'))


class FileOptions(NamedTuple):
    """What the user says of a file, since the file cannot."""

    columns: Sequence[str] | None = None  # The names of the columns, if it has no header.
    records: str | None = None  # The path to the rows of a nested document, or a sheet's name.
    encoding: str | None = None


class Wanted(NamedTuple):
    """The fields to read. A format may give others too."""

    names: Sequence[str]  # As the templates spell them.
    and_others: bool = False
    is_quiet: bool = False  # A second pass over a file logs nothing.


@dataclasses.dataclass(frozen=True)
class Format:
    """Reads a file's records as a stream. It raises a `ValueError` rather than drop one."""

    records: Callable[[Any, FileOptions, Wanted], Iterator[Record]]  # Of a path, or of `Rows`.
    unit: str = "line"  # What the number of a record counts.
    takes_column_names: bool = False
    is_nested: bool = False  # Whether RECORDS applies to it.
    has_types: bool = False  # Whether it tells a number from a text of digits.


def fault(path: object, line: int, cause: str) -> ValueError:
    return ValueError(f"{path}, line {line}: {cause}")


def check_record(record: Mapping[str, Any]) -> None:
    """A text counts by its characters, and any other value as one."""
    size, values = 0, list(record.values())
    for _ in range(DEPTH_LIMIT):
        inner: list[Any] = []
        for value in values:
            if isinstance(value, str):
                size += len(value)
            elif isinstance(value, list | dict):
                inner.append(value)
            else:
                size += len(value) if isinstance(value, bytes) else 1
        if size > ROW_LIMIT:
            raise ValueError(f"{TOO_LONG} Shorten or split it.")
        if not inner:
            return
        values = [v for each in inner for v in (each.values() if isinstance(each, dict) else each)]
    raise ValueError(TOO_DEEP)


def checked_json(path: object, chunks: Iterable[str], row_depth: int) -> Iterator[str]:
    """Passes a document on, but stops before a parser would take long or run out of memory.

    `row_depth` counts the brackets that are open inside a row.
    """
    line, depth, in_text, escape = 1, 0, 0, b""
    row_line, row_size = 1, 0  # Of all since the last mark that is outside the rows.
    for chunk in chunks:
        content = escape + chunk.encode()
        content = content.replace(b"\\\\", b"__").replace(b'\\"', b"__")
        escape = b"\\" if content.endswith(b"\\") else b""
        codes = np.frombuffer(content, np.uint8)
        marks = np.flatnonzero(_IS_MARK[codes])
        are_quotes = codes[marks] == ord('"')
        marks = marks[~are_quotes & (are_quotes.cumsum() % 2 == in_text)]
        steps = _STEPS[codes[marks]]
        depths = depth + steps.cumsum()
        if (too_deep := marks[depths >= row_depth + DEPTH_LIMIT]).size:
            raise fault(path, line + content.count(b"\n", 0, too_deep[0]), TOO_DEEP)
        outside = marks[depths - (steps > 0) < row_depth]
        row_size += outside[0] if outside.size else len(content)
        if row_size > _LONGEST_JSON_ROW:
            advice = "Shorten or split it. If it holds many rows, set RECORDS to their path."
            raise fault(path, row_line, f"{TOO_LONG} {advice}")
        if outside.size:
            row_line = line + content.count(b"\n", 0, outside[-1])
            row_size = len(content) - outside[-1]
        line += content.count(b"\n")
        depth += int(steps.sum())
        in_text = (in_text + int(are_quotes.sum())) % 2
        yield chunk
