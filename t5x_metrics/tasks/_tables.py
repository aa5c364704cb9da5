"""Reads users' TSV, CSV and JSONL files into rows. No row is dropped or merged silently."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterator
from typing import Any

from etils import epath

Row = tuple[int, dict[str, Any]]  # The line that it starts on, and its values by column.
_Record = tuple[int, list[str]]


def read_rows(file: epath.PathLike) -> list[Row]:
    path = epath.Path(file)
    readers = {".tsv": _tsv_records, ".csv": _csv_records}
    suffix = path.suffix.lower()
    if not path.exists() or path.is_dir():
        raise FileNotFoundError(f"There is no file {path}. Check the path.")
    if suffix not in (*readers, ".jsonl"):
        raise ValueError(f"Cannot tell the format of {path}. Name it .tsv, .csv or .jsonl.")
    try:
        text = _decode(path.read_bytes())
        rows = list(_json_rows(text) if suffix == ".jsonl" else _by_header(readers[suffix](text)))
    except ValueError as error:
        raise ValueError(f"{path}, {error}") from error
    if not rows:
        raise ValueError(f"{path} has no examples.")
    return rows


def _decode(content: bytes) -> str:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line}: this is not UTF-8. Save the file as UTF-8.") from error
    return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")


def _json_rows(text: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            try:
                # Numbers stay as they were typed, as they do in the other formats.
                row = json.loads(line, parse_int=str, parse_float=str)
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number}: not JSON ({error.msg}).") from error
            if not isinstance(row, dict):
                raise ValueError(f"line {number}: each line must be one JSON object.")
            yield number, row


def _csv_records(text: str) -> list[_Record]:
    header = re.sub(r'"[^"]*"', "", text.lstrip().partition("\n")[0])
    return _quoted_records(text, max(",;\t", key=header.count))


def _tsv_records(text: str) -> list[_Record]:
    """Takes quotes as text, as GLUE does, unless a CSV writer evidently put them there."""
    raw = [(number, line.split("\t")) for number, line in enumerate(text.split("\n"), 1) if line]
    if '"' not in text:
        return raw
    try:
        quoted = _quoted_records(text, "\t")
    except ValueError:
        return raw
    rewritten = io.StringIO()
    csv.writer(rewritten, delimiter="\t", lineterminator="\n").writerows(f for _, f in quoted)
    by_writer = text.startswith('"') or rewritten.getvalue().split() == text.split()
    # Two stray quotes can look like one field over several lines, each of them a whole row.
    merges_rows = len(quoted) < len(raw) and len({len(fields) for _, fields in raw}) == 1
    return quoted if by_writer and not merges_rows else raw


def _quoted_records(text: str, delimiter: str) -> list[_Record]:
    reader = csv.reader(io.StringIO(text, newline="\n"), delimiter=delimiter, strict=True)
    records, line = [], 1
    try:
        for fields in reader:
            if fields:
                records.append((line, fields))
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f'line {line}: {error}. Close each quoted field, and double any " inside it.'
        ) from error
    return records


def _by_header(records: list[_Record]) -> Iterator[Row]:
    filled = [(line, fields) for line, fields in records if any(map(str.strip, fields))]
    header_line, header = filled[0] if filled else (1, [])
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise ValueError(f"line {header_line}: two columns are named {repeated[0]!r}. Rename one.")
    for line, fields in filled[1:]:
        if len(fields) != len(header):
            raise ValueError(
                f"line {line}: {len(fields)} field(s), but the header on line {header_line} has "
                f"{len(header)}. Quote any field that holds the separator or a line break."
            )
        yield line, dict(zip(header, fields, strict=True))
