"""The CRC-32 of each file in a checkpoint. Processes share the reading."""

import concurrent.futures
import os
import re
import zlib
from collections.abc import Iterable, Mapping

import jax
from etils import epath

from t5x_metrics._src.base.files import files_below
from t5x_metrics._src.base.watchdog import note_progress
from t5x_metrics._src.runs.layout import STATE

Checksums = dict[str, str]  # By a file's path inside the checkpoint.
_BYTES_AT_ONCE = 2**23
_READERS = 8


class DamagedCheckpoint(ValueError):
    """Names the file that is not as it was saved."""


def checksum_of(content: bytes) -> str:
    return f"{zlib.crc32(content):08x}"


def names_below(checkpoint: epath.Path, folder: str) -> list[str]:
    return [os.fspath(file.relative_to(checkpoint)) for file in files_below(checkpoint / folder)]


def of_arrays(stored: Mapping[str, str]) -> Checksums:
    return {name: checksum for name, checksum in stored.items() if name.startswith(f"{STATE}/")}


def is_own_share(name: str) -> bool:
    """Whether this process reads the file. Each takes those that it wrote, and still has cached."""
    writer = re.search(r"\.process_(\d+)/", name)
    index = int(writer[1]) if writer else 0
    return index % jax.process_count() == jax.process_index()


def compute(checkpoint: epath.Path, names: Iterable[str]) -> Checksums:
    """A missing file is left out."""
    names = list(names)
    with concurrent.futures.ThreadPoolExecutor(_READERS, "Checksums") as pool:
        found = pool.map(checksum_of_file, [checkpoint / name for name in names])
        return {name: checksum for name, checksum in zip(names, found, strict=True) if checksum}


def verify(checkpoint: epath.Path, expected: Mapping[str, str]) -> None:
    found = compute(checkpoint, expected)
    for name, checksum in expected.items():
        if name not in found:
            raise DamagedCheckpoint(f"{checkpoint / name} is missing")
        if found[name] != checksum:
            raise DamagedCheckpoint(f"{checkpoint / name} is damaged: its checksum has changed")


def checksum_of_file(path: epath.Path) -> str | None:
    crc = 0
    try:
        with path.open("rb") as file:
            while content := file.read(_BYTES_AT_ONCE):
                crc = zlib.crc32(content, crc)
                note_progress()
    except FileNotFoundError:
        return None
    return f"{crc:08x}"
