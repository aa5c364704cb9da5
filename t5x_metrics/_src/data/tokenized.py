"""Pairs of texts with their tokens, in a memory-mapped Arrow file."""

import hashlib
import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from t5x_metrics._src.data.source import FEATURES, Example
from t5x_metrics._src.data.vocabulary import Vocabulary, encode_batch

_ROWS_IN_A_PART = 1024
_TEXTS = ("input_text", "target_text")
_SCHEMA = pa.schema(
    [(name, pa.string()) for name in _TEXTS] + [(name, pa.list_(pa.int32())) for name in FEATURES]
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
        self.notes = json.loads(metadata["notes"])
        self._parts = [reader.get_batch(number) for number in range(last)]
        self._size = sum(part.num_rows for part in self._parts)
        self._tokens = [[_Ragged(part[name]) for name in FEATURES] for part in self._parts]

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, number: int, /) -> Example:
        part, row = divmod(number, _ROWS_IN_A_PART)
        inputs, targets = self._tokens[part]
        return Example(inputs[row], targets[row])

    def lengths(self) -> Iterator[np.ndarray]:
        for features in self._tokens:
            yield np.stack([np.diff(feature.offsets) for feature in features], axis=1)

    def texts(self) -> Iterator[tuple[str, str]]:
        for part in self._parts:
            yield from zip(*(part[name].to_pylist() for name in _TEXTS), strict=True)


def write_tokenized(
    path: os.PathLike[str], pairs: Iterable[tuple[str, str]], vocabulary: Vocabulary, notes: Any
) -> None:
    """`notes` are stored as JSON once `pairs` is used up, so reading those may add to them."""
    digest, remaining = hashlib.sha256(), iter(pairs)
    with pa.ipc.new_file(os.fspath(path), _SCHEMA) as writer:
        while part := list(itertools.islice(remaining, _ROWS_IN_A_PART)):
            texts = list(zip(*part, strict=True))
            tokens = [_tokens_with_eos(vocabulary, side) for side in texts]
            digest.update(repr((texts, tokens)).encode())
            writer.write_batch(pa.record_batch([*texts, *tokens], _SCHEMA))
        # The file's own metadata comes first, so an empty last part holds what is known last.
        metadata = {"digest": digest.hexdigest(), "notes": json.dumps(notes)}
        writer.write_batch(pa.record_batch([[]] * len(_SCHEMA), _SCHEMA), metadata)


def _tokens_with_eos(vocabulary: Vocabulary, texts: Sequence[str]) -> list[list[Any]]:
    end = vocabulary.eos_id
    return [[*ids, end] for ids in encode_batch(vocabulary, texts)]


class _Ragged:
    """A column of lists, as NumPy views of the file."""

    def __init__(self, column: pa.ListArray) -> None:
        self.offsets = _view(column.offsets)
        self._values = _view(column.values)

    def __getitem__(self, row: int) -> np.ndarray:
        return self._values[self.offsets[row] : self.offsets[row + 1]]


def _view(array: pa.Int32Array) -> np.ndarray:
    return np.frombuffer(array.buffers()[1], np.int32, len(array))
