"""What stands beside a checkpoint's arrays: its `progress.json`, and each file's checksum.

Since format version 2 it holds the checksums of all other files, and one of itself.
"""

import concurrent.futures
import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from t5x_metrics._src.base import migration
from t5x_metrics._src.base.encoding import Arrays, from_json
from t5x_metrics._src.base.files import files_below, write_atomically
from t5x_metrics._src.base.watchdog import note_progress
from t5x_metrics._src.runs.layout import PROGRESS, STATE, check_format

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


def write_progress(
    checkpoint: epath.Path, fields: Mapping[str, Any], large_arrays: Arrays, checksums: Checksums
) -> None:
    """Takes what `to_json` made. Until its last step, an earlier progress there stays whole."""
    stored = dict(fields)
    stored["checksums"] = dict(checksums)
    if large_arrays:
        buffer = io.BytesIO()
        np.savez_compressed(buffer, **large_arrays)  # type: ignore[arg-type]
        checksum = checksum_of(buffer.getvalue())
        name = f"progress-{checksum}.npz"
        write_atomically(checkpoint / name, buffer.getvalue())
        stored["large_arrays"] = name
        stored["checksums"][name] = checksum
    stored["own_checksum"] = _checksum_of_fields(stored)
    write_atomically(checkpoint / PROGRESS, json.dumps(stored, allow_nan=False).encode())


def read_header(checkpoint: epath.Path) -> dict[str, Any]:
    """The checked fields, with no large array in its place yet."""
    return migration.checkpoint_progress(from_json(_read_checked(checkpoint)))


def read_progress(checkpoint: epath.Path) -> dict[str, Any]:
    stored = _read_checked(checkpoint)
    if "large_arrays" not in stored:
        return migration.checkpoint_progress(from_json(stored))
    with np.load(io.BytesIO((checkpoint / stored["large_arrays"]).read_bytes())) as large_arrays:
        return migration.checkpoint_progress(from_json(stored, large_arrays))


def _read_checked(checkpoint: epath.Path) -> dict[str, Any]:
    path = checkpoint / PROGRESS
    try:
        stored = json.loads(path.read_bytes())
    except ValueError:
        stored = None
    if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
        raise DamagedCheckpoint(f"{path} is damaged: it is cut short, or no JSON object")
    check_format(stored, checkpoint)
    is_as_written = stored.pop("own_checksum", None) == _checksum_of_fields(stored)
    if not (is_as_written or migration.is_whole_without_checksum(stored)):
        raise DamagedCheckpoint(f"{path} is damaged: its fields are not those that were saved")
    return stored


def _checksum_of_fields(stored: Mapping[str, Any]) -> str:
    return checksum_of(json.dumps(stored, sort_keys=True).encode())
