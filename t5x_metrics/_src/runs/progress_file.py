"""A checkpoint's `progress.json`, with the file of large arrays that may stand beside it.

Since format version 2 it holds the checksums of all other files, and one of itself.
"""

import io
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from t5x_metrics._src.base.encoding import Arrays, from_json
from t5x_metrics._src.base.files import write_atomically
from t5x_metrics._src.runs.checksums import Checksums, DamagedCheckpoint, checksum_of
from t5x_metrics._src.runs.layout import PROGRESS
from t5x_metrics._src.runs.stamp import check_format

_KEYS_OF_VERSION_1 = {"step", "arrays", "scores", "evaluated_step", "hooks", "window"}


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
    return from_json(_read_checked(checkpoint))


def read_progress(checkpoint: epath.Path) -> dict[str, Any]:
    stored = _read_checked(checkpoint)
    if "large_arrays" not in stored:
        return from_json(stored)
    with np.load(io.BytesIO((checkpoint / stored["large_arrays"]).read_bytes())) as large_arrays:
        return from_json(stored, large_arrays)


def _read_checked(checkpoint: epath.Path) -> dict[str, Any]:
    path = checkpoint / PROGRESS
    try:
        stored = json.loads(path.read_bytes())
    except ValueError:
        stored = None
    if not isinstance(stored, dict) or not isinstance(stored.get("format_version"), int):
        raise DamagedCheckpoint(f"{path} is damaged: it is cut short, or no JSON object")
    check_format(stored, checkpoint)
    if stored["format_version"] == 1:
        if not stored.keys() >= _KEYS_OF_VERSION_1:
            raise DamagedCheckpoint(f"{path} is damaged: it lacks a field")
    elif stored.pop("own_checksum", None) != _checksum_of_fields(stored):
        raise DamagedCheckpoint(f"{path} is damaged: its checksum has changed")
    return stored


def _checksum_of_fields(stored: Mapping[str, Any]) -> str:
    return checksum_of(json.dumps(stored, sort_keys=True).encode())
