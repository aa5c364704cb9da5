"""Streams the rows of a user's file, in any of the formats. None is dropped or merged silently."""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from etils import epath

from t5x_metrics._src.data.files.delimited import Row, delimited_rows
from t5x_metrics._src.data.files.lines import ROW_LIMIT, TOO_LONG, fault, read_lines
from t5x_metrics._src.data.files.templates import find_column

File: TypeAlias = epath.PathLike | Sequence[epath.PathLike]
_JSONL = (".jsonl", ".ndjson", ".json")
_TABLES = (".tsv", ".csv", *_JSONL, ".parquet")
# Numbers stay as they were typed, as they do in the other formats.
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)


class Table:
    """A file, or a pair of line-aligned files."""

    def __init__(self, file: File) -> None:
        paths: list[Any] = list(file) if isinstance(file, list | tuple) else [file]
        self._paths = [epath.Path(path) for path in paths]
        plain = [p.with_suffix("") if p.suffix.lower() == ".gz" else p for p in self._paths]
        suffixes = [path.suffix.lower() for path in plain]
        if isinstance(file, list | tuple) and (len(paths) != 2 or set(suffixes) & set(_TABLES)):
            raise ValueError(
                "A list of files is a pair of line-aligned text files, [inputs, targets], not "
                f"{[str(path) for path in paths]}. Join the parts of a table into one file."
            )
        for path in self._paths:
            if not path.exists() or path.is_dir():
                raise FileNotFoundError(f"There is no file {path}. Check the path.")
        self.stem, self._format = plain[0].stem, ".txt" if len(paths) == 2 else suffixes[0]
        if self._format not in (*_TABLES, ".txt"):
            raise ValueError(
                f"Cannot tell the format of {self}. Name it .tsv, .csv, .jsonl or .txt, with or "
                "without .gz, or .parquet."
            )
        self.is_delimited = self._format in (".tsv", ".csv")

    def __str__(self) -> str:
        return " and ".join(map(str, self._paths))

    def fault(self, number: int, cause: object) -> ValueError:
        unit = "row" if self._format == ".parquet" else "line"
        return ValueError(f"{self}, {unit} {number}: {cause}")

    def rows(self, wanted: Sequence[str], columns: Sequence[str] | None) -> Iterator[Row]:
        """Yields the `wanted` columns. `columns` stands in for a CSV or TSV file's header."""
        if self.is_delimited:
            yield from delimited_rows(self._paths[0], self._format == ".tsv", wanted, columns)
            return
        if self._format == ".txt":
            rows = _aligned_rows(self._paths)
        elif self._format == ".parquet":
            rows = _parquet_rows(self._paths[0], wanted)
        else:
            rows = _json_rows(self._paths[0])
        for number, row in rows:
            try:
                texts = {
                    n: _as_text(n, row[n if n in row else find_column(n, row)]) for n in wanted
                }
            except ValueError as error:
                raise self.fault(number, error) from None
            if sum(map(len, texts.values())) > ROW_LIMIT:
                raise self.fault(number, f"{TOO_LONG} Shorten or split it.")
            yield number, texts


def _as_text(column: str, value: Any) -> str:
    if isinstance(value, str):
        return value
    is_nan = isinstance(value, float | np.floating) and math.isnan(value)
    if value is None or is_nan or isinstance(value, list | dict):
        shown = "NaN" if is_nan else json.dumps(value, default=str)[:40]
        raise ValueError(f"{column!r} is {shown}; it must be text or a number.")
    if isinstance(value, bytes):
        return value.decode()
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _aligned_rows(paths: list[epath.Path]) -> Iterator[tuple[int, dict[str, Any]]]:
    """A blank line is a row here, since only its place ties a line to its partner."""
    files = [read_lines(path) for path in paths]
    for number, lines in enumerate(itertools.zip_longest(*files), 1):
        if None in lines:
            short = lines.index(None)
            count = number + sum(1 for _ in files[1 - short])
            raise fault(
                paths[1 - short],
                number,
                f"this file has {count} lines, but {paths[short]} has {number - 1}. "
                "Line-aligned files need the same number, blank lines included.",
            )
        yield number, {k: line[1] for k, line in zip(("inputs", "targets"), lines, strict=False)}


def _json_rows(path: epath.Path) -> Iterator[tuple[int, dict[str, Any]]]:
    advice = "Write one whole JSON object on each line."
    for number, line in read_lines(path):
        if line.strip():
            try:
                row = _JSON.decode(line)
            except (json.JSONDecodeError, RecursionError) as error:
                cause = getattr(error, "msg", "nested too deeply")
                raise fault(path, number, f"not JSON ({cause}). {advice}") from None
            if not isinstance(row, dict):
                raise fault(path, number, f"not an object. {advice}")
            yield number, row


def _parquet_rows(path: epath.Path, wanted: Sequence[str]) -> Iterator[tuple[int, dict[str, Any]]]:
    numbers = itertools.count(1)
    try:
        with path.open("rb") as stream:
            # With a buffer it reads a page at a time. A row group may be the whole file.
            file = pq.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            names = list({find_column(name, file.schema_arrow.names) for name in wanted})
            for batch in file.iter_batches(256, columns=names, use_threads=False):
                for values in zip(*(_values(batch[name]) for name in names), strict=True):
                    yield next(numbers), dict(zip(names, values, strict=True))
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet ({error}). Write it again.") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _values(column: pa.Array) -> Any:
    # As a Python float, a float32 3.8 would read 3.799999952316284.
    is_float = pa.types.is_floating(column.type)
    return column.to_numpy(zero_copy_only=False) if is_float else column.to_pylist()
