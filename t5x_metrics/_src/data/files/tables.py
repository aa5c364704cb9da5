"""Streams the records of a user's file, in any of the formats, as texts by column."""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from etils import epath

from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.data.files import delimited, jsonl, parquet, text
from t5x_metrics._src.data.files.format import Columns, Format
from t5x_metrics._src.data.files.lines import ROW_LIMIT, TOO_LONG
from t5x_metrics._src.data.files.templates import find_column

File: TypeAlias = epath.PathLike | Sequence[epath.PathLike]

FORMATS: dict[str, Format] = {
    ".tsv": delimited.TSV,
    ".csv": delimited.CSV,
    ".jsonl": jsonl.JSONL,
    ".ndjson": jsonl.JSONL,
    ".json": jsonl.JSONL,
    ".txt": text.TEXT,
    ".parquet": parquet.PARQUET,
}


class Table:
    """A file, or a pair of line-aligned files."""

    def __init__(self, file: File) -> None:
        is_pair = isinstance(file, list | tuple)
        given: Any = file if is_pair else [file]
        self.paths = [to_path(path) for path in given]
        names = [_without_gz(path) for path in self.paths]
        suffixes = [name.suffix.lower() for name in names]
        are_texts = all(FORMATS.get(suffix, text.TEXT) is text.TEXT for suffix in suffixes)
        if is_pair and not (len(self.paths) == 2 and are_texts):
            raise ValueError(
                "A list of files is a pair of line-aligned text files, [inputs, targets], not "
                f"{list(map(str, self.paths))}. Join the parts of a table into one file."
            )
        for path in self.paths:
            if not path.exists() or path.is_dir():
                raise FileNotFoundError(f"There is no file {path}. Check the path.")
        self.stem = names[0].stem
        self._suffix = ".txt" if is_pair else suffixes[0]
        if self._suffix not in FORMATS:
            raise ValueError(
                f"Cannot tell the format of {self}. Name it one of {', '.join(FORMATS)}, "
                "with .gz after that if it is compressed text."
            )
        self.format = FORMATS[self._suffix]

    def __str__(self) -> str:
        return " and ".join(map(str, self.paths))

    def digest(self) -> str:
        """Equal for files that read alike, whatever their names and dates."""
        digests = [self._suffix]
        for path in self.paths:
            digest = hashlib.sha256()
            with path.open("rb") as file:
                while chunk := file.read(2**20):
                    digest.update(chunk)
            digests.append(digest.hexdigest())
        return " ".join(digests)

    def fault(self, number: int, cause: object) -> ValueError:
        return ValueError(f"{self}, {self.format.unit} {number}: {cause}")

    def rows(self, columns: Columns) -> Iterator[tuple[int, dict[str, str]]]:
        """Yields each record's number, and the text of its wanted columns."""
        if len(self.paths) == 2:
            records = text.aligned_records(*self.paths)
        else:
            records = self.format.records(self.paths[0], columns)
        for number, record in records:
            try:
                texts = {name: _text_of(record, name) for name in columns.wanted}
            except ValueError as error:
                raise self.fault(number, error) from None
            if sum(map(len, texts.values())) > ROW_LIMIT:
                raise self.fault(number, f"{TOO_LONG} Shorten or split it.")
            yield number, texts


def _without_gz(path: epath.Path) -> epath.Path:
    return path.with_suffix("") if path.suffix.lower() == ".gz" else path


def _text_of(record: Mapping[str, Any], column: str) -> str:
    value = record[column if column in record else find_column(column, record)]
    if isinstance(value, str):
        return value
    is_nan = isinstance(value, float | np.floating) and math.isnan(value)
    if value is None or is_nan or isinstance(value, list | dict):
        shown = "NaN" if is_nan else json.dumps(value, default=str)[:40]
        raise ValueError(f"{column!r} is {shown}; it must be text or a number.")
    if isinstance(value, bytes):
        return value.decode()
    return json.dumps(value) if isinstance(value, bool) else str(value)
