"""Pairs of texts with their tokens, in a memory-mapped Arrow file."""

import bisect
import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from t5x_metrics._src.base.console import progress
from t5x_metrics._src.data.files.pairs import Pair, PairReader
from t5x_metrics._src.data.files.tables import Place, Table
from t5x_metrics._src.data.files.vocabulary_check import VocabularyCheck
from t5x_metrics._src.data.source import FEATURES, Example
from t5x_metrics._src.data.vocabulary import Vocabulary, encode_batch

_ROWS_IN_A_PART, _CHARACTERS_IN_A_PART = 1024, 2**18  # Whichever comes first.
_TEXTS = ("input_text", "target_text")
_SCHEMA = pa.schema(
    [(name, pa.string()) for name in _TEXTS]
    + [(name, pa.list_(pa.int32())) for name in FEATURES]
    + [(name, pa.int64()) for name in Place._fields]
)


class Tokenized:
    """A `Source` that also has the texts. Examples stay on disk until they are asked for.

    Attributes:
      digest: of the texts and the tokens.
      notes: what was given to `write_tokenized`.
    """

    def __init__(self, path: os.PathLike[str]) -> None:
        reader = pa.ipc.open_file(pa.memory_map(os.fspath(path)))
        last = reader.num_record_batches - 1
        metadata = reader.get_batch_with_custom_metadata(last).custom_metadata
        self.digest: str = metadata["digest"].decode()
        self.uses_id_0: bool = json.loads(metadata["uses_id_0"])
        self.notes = json.loads(metadata["notes"])
        self._parts = [reader.get_batch(number) for number in range(last)]
        self._starts = [0, *itertools.accumulate(part.num_rows for part in self._parts)]
        self._tokens = [[_Ragged(part[name]) for name in FEATURES] for part in self._parts]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, number: int, /) -> Example:
        part, row = self._locate(number)
        inputs, targets = self._tokens[part]
        return Example(inputs[row], targets[row])

    def lengths(self) -> Iterator[np.ndarray]:
        for features in self._tokens:
            yield np.stack([np.diff(feature.offsets) for feature in features], axis=1)

    def place(self, number: int) -> Place:
        part, row = self._locate(number)
        return Place(*(self._parts[part][name][row].as_py() for name in Place._fields))

    def texts(self) -> Iterator[tuple[str, str]]:
        for part in self._parts:
            yield from zip(*(part[name].to_pylist() for name in _TEXTS), strict=True)

    def _locate(self, number: int) -> tuple[int, int]:
        part = bisect.bisect_right(self._starts, number) - 1
        return part, number - self._starts[part]


class Part(NamedTuple):
    """Some pairs, and the ids of their inputs and targets, with no EOS."""

    pairs: Sequence[Pair]
    input_ids: Sequence[Sequence[int]]
    target_ids: Sequence[Sequence[int]]


def encode_in_parts(pairs: Iterable[Pair], vocabulary: Vocabulary) -> Iterator[Part]:
    for part in _in_parts(pairs):
        input_ids = encode_batch(vocabulary, [pair.input for pair in part])
        yield Part(part, input_ids, encode_batch(vocabulary, [pair.target for pair in part]))


def _in_parts(pairs: Iterable[Pair]) -> Iterator[list[Pair]]:
    part: list[Pair] = []
    characters = 0
    for pair in pairs:
        part.append(pair)
        characters += len(pair.input) + len(pair.target)
        if len(part) == _ROWS_IN_A_PART or characters >= _CHARACTERS_IN_A_PART:
            yield part
            part, characters = [], 0
    if part:
        yield part


def read_and_check(table: Table, reader: PairReader, vocabulary: Vocabulary) -> Iterator[Part]:
    """Warns at the end about the texts that the vocabulary cannot hold."""
    check, count = VocabularyCheck(table, vocabulary), 0
    with progress(f"reading {table.paths[0].name}", None) as update:
        for part in encode_in_parts(reader.read(table), vocabulary):
            for pair, input_ids, target_ids in zip(*part, strict=True):
                check.add(pair, input_ids, target_ids)
            count += len(part.pairs)
            update(count)
            yield part
    check.warn()


def write_tokenized(path: os.PathLike[str], parts: Iterable[Part], eos_id: int, notes: Any) -> None:
    """`notes` are stored as JSON once `parts` is used up, so reading those may add to them."""
    digest, uses_id_0 = hashlib.sha256(), eos_id == 0
    with pa.ipc.new_file(os.fspath(path), _SCHEMA) as writer:
        for part in parts:
            texts = ((pair.input, pair.target, pair.place) for pair in part.pairs)
            inputs, targets, places = zip(*texts, strict=True)
            sides = part.input_ids, part.target_ids
            content = [inputs, targets, *([[*ids, eos_id] for ids in side] for side in sides)]
            uses_id_0 = uses_id_0 or any(0 in ids for side in sides for ids in side)
            digest.update(repr(content).encode())
            writer.write_batch(pa.record_batch([*content, *zip(*places, strict=True)], _SCHEMA))
        # The file's own metadata comes first, so an empty last part holds what is known last.
        metadata = {
            "digest": digest.hexdigest(),
            "uses_id_0": json.dumps(uses_id_0),
            "notes": json.dumps(notes),
        }
        writer.write_batch(pa.record_batch([[]] * len(_SCHEMA), _SCHEMA), metadata)


class _Ragged:
    """A column of lists, as NumPy views of the file."""

    def __init__(self, column: pa.ListArray) -> None:
        self.offsets = _view(column.offsets)
        self._values = _view(column.values)

    def __getitem__(self, row: int) -> np.ndarray:
        return self._values[self.offsets[row] : self.offsets[row + 1]]


def _view(array: pa.Int32Array) -> np.ndarray:
    return np.frombuffer(array.buffers()[1], np.int32, len(array))
