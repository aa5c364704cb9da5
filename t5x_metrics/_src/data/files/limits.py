"""The limits on a row, which are the same in every format."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

ROW_LIMIT = 1_000_000  # Characters.
DEPTH_LIMIT = 100  # Lists and objects inside each other.
TOO_LONG = f"the row is longer than the limit of {ROW_LIMIT:,} characters."
TOO_DEEP = f"lists and objects are nested deeper than the limit of {DEPTH_LIMIT}. Flatten them."

# JSON may spell one character in 12 bytes, as `\ud83d\ude00`.
_LONGEST_JSON_ROW = 12 * ROW_LIMIT
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_IS_MARK = np.isin(np.arange(256), list(b'[]{},:"'))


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
