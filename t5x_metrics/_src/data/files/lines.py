"""Text files, plain or gzipped, and the formats whose rows are their lines."""

import contextlib
import gzip
import io
import itertools
import json
import re
import zlib
from collections.abc import Callable, Generator, Iterator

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
_CHUNK = 2**20
_LONGEST_LINE = ROW_LIMIT + 8  # With a byte-order mark and a line end.
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # Bytes that do not decode become surrogates.


def read_lines(path: epath.Path, encoding: str | None, *, is_table: bool = False) -> Iterator[Line]:
    """Only LF and CRLF end a line, unless the file ends its lines in CR, as Macs used to."""
    for number, text, end in _read(path, encoding, is_table, lambda f: f.readline(_LONGEST_LINE)):
        # Joined files have a byte-order mark at each joint.
        line = text.removesuffix(end).rstrip("\r").removeprefix("\ufeff")
        if len(line) > ROW_LIMIT or len(text) == _LONGEST_LINE:
            raise fault(path, number, f"{TOO_LONG} Shorten or split it.")
        yield number, line


def read_chunks(path: epath.Path, encoding: str | None) -> Generator[str, None, None]:
    yield from (text for _, text, _ in _read(path, encoding, False, lambda f: f.read(_CHUNK)))


def _read(
    path: epath.Path, encoding: str | None, is_table: bool, read: Callable[[io.TextIOBase], str]
) -> Iterator[tuple[int, str, str]]:
    """Yields each piece that `read` gives, between its first line's number and the line end."""
    line = 1
    try:
        with _opened(path, encoding, is_table) as (file, end):
            while text := read(file):
                if ("\0" in text or not text.isascii()) and (bad := _NOT_TEXT.search(text)):
                    cause = f"this is not {encoding or 'UTF-8'}"
                    if bad[0] == "\0":
                        cause = "a NUL byte is not text"
                    advice = "Save it as UTF-8 text, or set ENCODING to its own, such as 'cp1252'."
                    raise fault(path, line + text.count(end, 0, bad.start()), f"{cause}. {advice}")
                yield line, text, end
                line += text.count(end)
    except (EOFError, gzip.BadGzipFile, zlib.error, UnicodeDecodeError) as error:
        cause = f"the file is cut short or damaged at or after this line ({error}). Copy it again."
        raise fault(path, line, cause) from error


@contextlib.contextmanager
def _opened(
    path: epath.Path, given: str | None, is_table: bool
) -> Iterator[tuple[io.TextIOBase, str]]:
    """A file that shows itself to be Unicode, as by a byte-order mark, is read so."""
    with path.open("rb") as file:
        is_gzip = file.read(2) == b"\x1f\x8b"  # Browsers unpack a download and leave its name.
        file.seek(0)
        stream = gzip.GzipFile(fileobj=file, mode="rb") if is_gzip else file
        start = stream.read(2**20)
        stream.seek(0)
        encoding: str = json.detect_encoding(start)
        if given and encoding == "utf-8":  # Which it says of any bytes that are not the others.
            encoding = given
        # Universal newlines would also end a line at a stray CR, and so misalign a pair of files.
        text = start.decode(encoding, "ignore")
        lone_crs, lfs = text.count("\r") - text.count("\r\n"), text.count("\n")
        # A table whose lines end in CR still has LF inside its quoted fields.
        end = "\r" if lone_crs > lfs and (is_table or not lfs) else "\n"
        with io.TextIOWrapper(stream, encoding, "surrogateescape", newline=end) as decoded:
            yield decoded, end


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
