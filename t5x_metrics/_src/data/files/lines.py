"""Streams the lines of a text file, whatever its compression, encoding and line ends."""

import codecs
import gzip
import itertools
import json
import re
import zlib
from collections.abc import Generator, Iterator

from etils import epath

from t5x_metrics._src.data.files.format import (
    ROW_LIMIT,
    TOO_LONG,
    FileOptions,
    Format,
    Record,
    Wanted,
    fault,
)

Line = tuple[int, str]  # Its number from 1, and its text without the line end.
_CHUNK_BYTES = 2**20
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # Bytes that do not decode become surrogates.


def read_lines(path: epath.Path, encoding: str | None, *, is_table: bool = False) -> Iterator[Line]:
    """Only LF and CRLF end a line, unless the file ends its lines in CR, as Macs used to."""
    number, rest, end = 0, "", ""
    for text in read_chunks(path, encoding):
        end = end or _line_end(text, is_table)
        *lines, rest = (rest + text).split(end)
        for line in lines:
            number += 1
            yield number, _trimmed(path, number, line)
        _trimmed(path, number + 1, rest)  # Refuses a long line without waiting for its end.
    if rest:
        yield number + 1, _trimmed(path, number + 1, rest)


def read_chunks(path: epath.Path, encoding: str | None) -> Generator[str, None, None]:
    """A file that shows itself to be Unicode, as by a byte-order mark, is read so."""
    line, end = 1, ""
    try:
        for text in _decoded_chunks(path, encoding):
            end = end or _line_end(text, is_table=False)
            if bad := _NOT_TEXT.search(text):
                cause = f"this is not {encoding or 'UTF-8'}"
                if bad[0] == "\0":
                    cause = "a NUL byte is not text"
                advice = "Save it as UTF-8 text, or set ENCODING to its own, such as 'cp1252'."
                raise fault(path, line + text.count(end, 0, bad.start()), f"{cause}. {advice}")
            line += text.count(end)
            yield text
    except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeDecodeError) as error:
        cause = f"the file is cut short or damaged at or after this line ({error}). Copy it again."
        raise fault(path, line, cause) from error


def _line_end(start: str, is_table: bool) -> str:
    lone_crs, lfs = start.count("\r") - start.count("\r\n"), start.count("\n")
    # A table whose lines end in CR still has LF inside its quoted fields.
    return "\r" if lone_crs > lfs and (is_table or not lfs) else "\n"


def _trimmed(path: epath.Path, number: int, line: str) -> str:
    line = line.rstrip("\r").removeprefix("\ufeff")  # Joined files have a mark at each joint.
    if len(line) > ROW_LIMIT:
        raise fault(path, number, f"{TOO_LONG} Shorten or split it.")
    return line


def _decoded_chunks(path: epath.Path, given: str | None) -> Iterator[str]:
    with path.open("rb") as file:
        # By content: browsers unpack a download and leave its name.
        is_gzip = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        stream = gzip.GzipFile(fileobj=file, mode="rb") if is_gzip else file
        chunk = stream.read(_CHUNK_BYTES)
        encoding: str = json.detect_encoding(chunk)  # UTF-8, -16 or -32, with or without a mark.
        errors = "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass"
        if given and encoding == "utf-8":  # Which it says of any bytes that are not the others.
            encoding = given
        decoder = codecs.getincrementaldecoder(encoding)(errors)
        while chunk:
            yield decoder.decode(chunk)
            chunk = stream.read(_CHUNK_BYTES)
        yield decoder.decode(b"", final=True)


def aligned_records(
    inputs: epath.Path, targets: epath.Path, options: FileOptions
) -> Iterator[Record]:
    """Pairs each line of one file with the same line of the other."""
    lines = itertools.zip_longest(
        *(read_lines(path, options.encoding) for path in (inputs, targets))
    )
    for number, (input_line, target_line) in enumerate(lines, 1):
        if input_line is None or target_line is None:
            shorter, longer = (inputs, targets) if input_line is None else (targets, inputs)
            count = number + sum(1 for _ in lines)
            raise fault(
                longer,
                number,
                f"this file has {count} lines, but {shorter} has {number - 1}. "
                "Line-aligned files need the same number, blank lines included.",
            )
        yield number, {"inputs": input_line[1], "targets": target_line[1]}


def _records(path: epath.Path, options: FileOptions, wanted: Wanted) -> Iterator[Record]:
    return ((number, {"inputs": text}) for number, text in read_lines(path, options.encoding))


TEXT = Format(_records)
