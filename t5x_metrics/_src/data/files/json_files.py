"""JSONL, with one object on each line, and JSON documents, whose rows are in a list."""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import ijson
import numpy as np
from etils import epath

from t5x_metrics._src.data.files.fields import Number, rows_at
from t5x_metrics._src.data.files.format import (
    DEPTH_LIMIT,
    ROW_LIMIT,
    TOO_DEEP,
    TOO_LONG,
    FileOptions,
    Format,
    Record,
    Wanted,
    fault,
)
from t5x_metrics._src.data.files.lines import read_chunks, read_lines

# Numbers stay as they were typed, as they do in the other formats.
DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, strict=False)
_BUFFER_BYTES = 2**19  # ijson scans an unfinished text again with each buffer.
_ADVICE = "Write one whole JSON object on each line, or name a file that is one document .json."
# JSON may spell one character in 12 bytes, as `\ud83d\ude00`.
_LONGEST_JSON_ROW = 12 * ROW_LIMIT
_STEPS = np.zeros(256, np.int8)
_STEPS[list(b"[{")], _STEPS[list(b"]}")] = 1, -1
_IS_MARK = np.isin(np.arange(256), list(b'[]{},:"'))


def is_document(path: epath.Path, options: FileOptions) -> bool:
    """Files named .json are of both kinds."""
    with contextlib.closing(read_chunks(path, options.encoding)) as chunks:
        start = "".join(itertools.islice(chunks, 5)).lstrip()  # Holds any line of JSONL.
    try:
        first, end = DECODER.raw_decode(start[:ROW_LIMIT])
    except (json.JSONDecodeError, RecursionError):
        return bool(start)
    if not isinstance(first, dict) or "\n" in start[:end]:
        return True
    return options.records is not None and not start[end:].strip()


def _lines(path: epath.Path, options: FileOptions, wanted: Wanted) -> Iterator[Record]:
    for number, line in read_lines(path, options.encoding):
        if not line.strip():
            continue
        record = _decode(path, line, number, _ADVICE)
        if not isinstance(record, dict):
            raise fault(path, number, f"not an object. {_ADVICE}")
        yield number, record


def _document(path: epath.Path, options: FileOptions, wanted: Wanted) -> Iterator[Record]:
    def rows(document: Any) -> Iterator[Any]:
        try:
            yield from rows_at(document, options.records or "")
        except ValueError as error:
            raise ValueError(f"{path}, record {count + 1}: {error}") from None

    count = 0
    try:
        for part in _parts(path, options):
            for row in rows(part):
                count += 1
                yield count, row
    except (ijson.JSONError, UnicodeDecodeError):
        # Python's parser takes the NaN that Python writes, and says where a fault is.
        text = "".join(_chunks(path, options))
        whole = _decode(path, text, None, "Mend it, or copy the file again.")
        yield from itertools.islice(enumerate(rows(whole), 1), count, None)


def _decode(path: epath.Path, text: str, line: int | None, advice: str) -> Any:
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise fault(path, line or error.lineno, f"not JSON ({error.msg}). {advice}") from None
    except RecursionError:
        raise fault(path, line or 1, TOO_DEEP) from None


def _parts(path: epath.Path, options: FileOptions) -> Iterator[Any]:
    """The document again and again, each time with one item of the first list in RECORDS."""
    keys = [key for key in (options.records or "").partition("[")[0].split(".") if key]
    prefix = ".".join([*keys, "item"])
    # The fields beside the list may come after it, so they take a pass of their own.
    outline = ijson.ObjectBuilder()
    inside = has_list = False
    for place, event, value in ijson.parse(_Utf8(path, options), buf_size=_BUFFER_BYTES):
        if event in ("start_array", "end_array") and place == ".".join(keys):
            inside, has_list = event == "start_array", True
            outline.event(event, value)
            if not keys:
                break
        elif not inside:
            outline.event(event, value)
    if not has_list:
        yield outline.value
        return
    items = outline.value
    for key in keys:
        if key not in items:
            raise ijson.JSONError("ijson cannot tell a dot in a key from one between keys.")
        items = items[key]
    for item in ijson.items(_Utf8(path, options), prefix, buf_size=_BUFFER_BYTES):
        items[:] = [item]
        yield outline.value


class _Utf8(io.RawIOBase):
    """A text file as the bytes that ijson takes, whatever its compression and encoding."""

    def __init__(self, path: epath.Path, options: FileOptions) -> None:
        self._chunks = _chunks(path, options)
        self._chunk = io.BytesIO()

    def readinto(self, buffer: Any) -> int:
        if not len(buffer):  # ijson asks so whether it gets bytes.
            return 0
        while not (size := self._chunk.readinto(buffer)):
            text = next(self._chunks, None)
            if text is None:
                return 0
            self._chunk = io.BytesIO(text.encode())
        return size


def _chunks(path: epath.Path, options: FileOptions) -> Iterator[str]:
    # The last list in RECORDS may go without its brackets.
    steps = re.findall(r"\[\]|[^.[\]]+", (options.records or "").removesuffix("[]"))
    return _checked(path, read_chunks(path, options.encoding), row_depth=len(steps) + 2)


def _checked(path: object, chunks: Iterable[str], row_depth: int) -> Iterator[str]:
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


JSONL = Format(_lines, is_nested=True, has_types=True)
# It follows RECORDS itself, to stream the rows.
DOCUMENT = Format(_document, unit="record", has_types=True)
