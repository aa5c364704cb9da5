"""JSONL, with one object on each line, and JSON documents, whose rows are in a list."""

import contextlib
import io
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import ijson
from etils import epath

from t5x_metrics._src.data.files.fields import Number, rows_at
from t5x_metrics._src.data.files.format import (
    ROW_LIMIT,
    TOO_DEEP,
    FileOptions,
    Format,
    Record,
    Wanted,
    checked_json,
    fault,
)
from t5x_metrics._src.data.files.lines import read_chunks, read_lines

# Numbers stay as they were typed, as they do in the other formats.
DECODER = json.JSONDecoder(parse_int=Number, parse_float=Number, strict=False)
_BUFFER_BYTES = 2**19  # ijson scans an unfinished text again with each buffer.
_ADVICE = "Write one whole JSON object on each line, or name a file that is one document .json."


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


def _decode(path: epath.Path, text: str, line: int | None, advice: str) -> Any:
    try:
        return DECODER.decode(text)
    except json.JSONDecodeError as error:
        raise fault(path, line or error.lineno, f"not JSON ({error.msg}). {advice}") from None
    except RecursionError:
        raise fault(path, line or 1, TOO_DEEP) from None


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


def _chunks(path: epath.Path, options: FileOptions) -> Iterator[str]:
    # The last list in RECORDS may go without its brackets.
    steps = re.findall(r"\[\]|[^.[\]]+", (options.records or "").removesuffix("[]"))
    return checked_json(path, read_chunks(path, options.encoding), row_depth=len(steps) + 2)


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


JSONL = Format(_lines, is_nested=True, has_types=True)
# It follows RECORDS itself, to stream the rows.
DOCUMENT = Format(_document, unit="record", has_types=True)
