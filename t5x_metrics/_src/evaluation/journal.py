"""A model's outputs on disk, appended as they come, so that a killed command loses one batch.

A journal is a header line, and then a JSON line for each example in the order that they ran.
"""

import contextlib
import hashlib
import logging
import os
import pathlib
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, NamedTuple, Self

import numpy as np
from etils import epath

from t5x_metrics._src.base.cache import cache_folder
from t5x_metrics._src.base.encoding import decode, encode
from t5x_metrics._src.base.files import is_local
from t5x_metrics._src.evaluation.model_pass import Outputs
from t5x_metrics._src.runs.layout import FORMAT_VERSION, UNFINISHED, VALUES

_logger = logging.getLogger(__name__)


class Journal:
    """Keeps in memory only where each example's line starts.

    Args:
      file: open for reading and writing. What it holds is kept if `fingerprint` is the same.
      batches: the numbers of the examples in each batch, in the order that they run.
      fingerprint: of all that the outputs depend on.

    Attributes:
      finished: how many of the batches it holds.
    """

    def __init__(self, file: IO[bytes], batches: Sequence[np.ndarray], fingerprint: str) -> None:
        self._file, self._batches = file, batches
        self._starts = np.zeros(sum(map(len, batches)), np.int64)
        self.finished = 0
        header = encode({"format_version": FORMAT_VERSION, "fingerprint": fingerprint}) + b"\n"
        found = file.readline()
        if found == header:
            self._keep_whole_batches()
            return
        if found.endswith(b"\n"):
            _logger.info("The unfinished results are of other data, weights or settings.")
        file.seek(0)
        file.write(header)
        file.truncate()

    def append(self, outputs: Sequence[Outputs]) -> None:
        """Takes those of each example in the next batch."""
        for number, output in zip(self._batches[self.finished].tolist(), outputs, strict=True):
            self._starts[number] = self._file.tell()
            self._file.write(_line(number, output))
        self._file.flush()
        self.finished += 1

    def __iter__(self) -> Iterator[Outputs]:
        """Yields the outputs in the examples' own order."""
        for start in self._starts:
            self._file.seek(int(start))
            yield decode(self._file.readline())["outputs"]

    def _keep_whole_batches(self) -> None:
        end = self._file.tell()
        for numbers in self._batches:
            if not all(map(self._reads_line_of, numbers.tolist())):
                break
            end = self._file.tell()
            self.finished += 1
        self._file.seek(end)
        self._file.truncate()

    def _reads_line_of(self, number: int) -> bool:
        self._starts[number] = self._file.tell()
        line = self._file.readline()
        try:
            return line == _line(number, decode(line)["outputs"])
        except (ValueError, KeyError, TypeError):
            return False


def _line(number: int, outputs: Outputs) -> bytes:
    """With a checksum, so that a damaged line is computed again."""
    stored = {"example": number, "outputs": outputs, "checksum": zlib.crc32(encode(outputs))}
    return encode(stored) + b"\n"


class Unfinished:
    """Holds a command's journals, and removes them when it has written all its results."""

    def __init__(self, output_dir: epath.Path) -> None:
        self._folder = _local_folder(output_dir) / UNFINISHED
        self._used: list[pathlib.Path] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        if error_type is None and self._used:
            for path in self._used:
                path.unlink(missing_ok=True)
            with contextlib.suppress(OSError):  # A killed job of other tasks has left a journal.
                self._folder.rmdir()

    def path_of(self, name: str) -> pathlib.Path:
        self._used.append(self._folder / name)
        return self._folder / name

    def take_over_values(self) -> None:
        """Also removes those of scorers that any other has kept here."""
        self._used += self._folder.glob(f"*{VALUES}")

    def open(self, name: str) -> IO[bytes]:
        self._folder.mkdir(parents=True, exist_ok=True)
        path = self.path_of(f"{name}.jsonl")
        return os.fdopen(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b")


class Resume(NamedTuple):
    """Where to look for the outputs of an earlier start, and of which weights they must be."""

    unfinished: Unfinished
    weights: str


def _local_folder(output_dir: epath.Path) -> pathlib.Path:
    """An object in a bucket cannot be appended to, so its journals stay on this machine."""
    if is_local(output_dir):
        return pathlib.Path(output_dir)
    root = cache_folder("outputs") or pathlib.Path(tempfile.gettempdir())
    return root / hashlib.sha256(os.fspath(output_dir).encode()).hexdigest()[:32]
