"""Streams the records of a user's file, in any of the formats, as texts by column."""

import fnmatch
import hashlib
import json
import logging
import math
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from etils import epath

from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.data.files import delimited, jsonl, parquet, text
from t5x_metrics._src.data.files.format import Columns, Format
from t5x_metrics._src.data.files.lines import ROW_LIMIT, TOO_LONG
from t5x_metrics._src.data.files.templates import find_column, matches

_logger = logging.getLogger(__name__)
_WILDCARD = re.compile(r"[*?]|\[[^]]+\]")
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


_LIST_IS_A_PAIR = (
    "A list of files is a pair of line-aligned text files, [inputs, targets]. A glob such as "
    "'part-*{suffix}' reads shards."
)


class Place(NamedTuple):
    """Where a record starts."""

    shard: int
    number: int


class Table:
    """A file, the shards that a glob matches, or a pair of line-aligned files."""

    def __init__(self, file: File) -> None:
        self._is_pair = isinstance(file, list | tuple)
        given: Any = file if self._is_pair else [file]
        self._given = [to_path(path) for path in given]
        self.paths = self._given if self._is_pair else _expand(self._given[0])
        suffixes = [_without_gz(path).suffix.lower() for path in self.paths]
        are_texts = all(FORMATS.get(suffix, text.TEXT) is text.TEXT for suffix in suffixes)
        if self._is_pair and not (len(self.paths) == 2 and are_texts):
            rule = _LIST_IS_A_PAIR.format(suffix="".join(suffixes[:1]))
            raise ValueError(f"Cannot read {list(map(str, self.paths))}. {rule}")
        for path in self.paths:
            if not path.exists() or path.is_dir():
                raise FileNotFoundError(f"There is no file {path}. Check the path.")
        self.stem = _without_gz(self._given[0]).stem
        if self.paths != self._given:
            self.stem = _WILDCARD.sub("", self.stem).strip("-_.") or self.paths[0].parent.name
        self._suffix = ".txt" if self._is_pair else suffixes[0]
        if not self._is_pair and len(set(suffixes)) > 1:
            raise ValueError(
                f"{self} matches files of the kinds {sorted(set(suffixes))}. Choose one."
            )
        if self._suffix not in FORMATS:
            raise ValueError(
                f"Cannot tell the format of {self}. Name it one of {', '.join(FORMATS)}, "
                "with .gz after that if it is compressed text."
            )
        self.format = FORMATS[self._suffix]

    def __str__(self) -> str:
        return " and ".join(map(str, self._given))

    def digest(self) -> str:
        """Equal for files that read alike, whatever their names and dates."""
        digests = ["pair" if self._is_pair else self._suffix]
        for path in self.paths:
            digest = hashlib.sha256()
            with path.open("rb") as file:
                while chunk := file.read(2**20):
                    digest.update(chunk)
            digests.append(digest.hexdigest())
        return " ".join(digests)

    def name_of(self, place: Place) -> str:
        file = self if self._is_pair else self.paths[place.shard]
        return f"{file}, {self.format.unit} {place.number}"

    def fault(self, place: Place, cause: object) -> ValueError:
        return ValueError(f"{self.name_of(place)}: {cause}")

    def warn_if_shards_are_paired(self, wanted: Collection[str]) -> None:
        if not self._is_pair:
            return
        first, second = self.paths
        if not any(matches(name, ["targets"]) for name in wanted):
            sign = f"No template reads {second}."
        elif (
            re.sub(r"\d+", "", first.name) == re.sub(r"\d+", "", second.name)
            and first.name != second.name
        ):
            sign = f"{second} is read as the targets of {first}."
        else:
            return
        _logger.warning("%s %s", sign, _LIST_IS_A_PAIR.format(suffix=".txt"))

    def rows(self, columns: Columns) -> Iterator[tuple[Place, dict[str, str]]]:
        """Yields where each record is, and the text of its wanted columns."""
        if self._is_pair:
            shards = [text.aligned_records(*self.paths)]
        else:
            shards = [self.format.records(path, columns) for path in self.paths]
        for shard, records in enumerate(shards):
            for number, record in records:
                place = Place(shard, number)
                try:
                    texts = {name: _text_of(record, name) for name in columns.wanted}
                except ValueError as error:
                    raise self.fault(place, error) from None
                if sum(map(len, texts.values())) > ROW_LIMIT:
                    raise self.fault(place, f"{TOO_LONG} Shorten or split it.")
                yield place, texts


def _expand(path: epath.Path) -> list[epath.Path]:
    """A file that has the very name wins. Shards come in the order of their numbers."""
    if path.exists() or not _WILDCARD.search(path.name):
        return [path]
    found = path.parent.iterdir() if path.parent.is_dir() else []
    shards = [
        each
        for each in found
        if fnmatch.fnmatchcase(each.name, path.name) and not each.name.startswith(".")
    ]
    if not shards:
        raise FileNotFoundError(f"There is no file that matches {path}. Check the path.")
    return sorted(shards, key=lambda each: re.sub(r"\d+", lambda n: n[0].zfill(20), each.name))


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
