"""What marks a folder as a run's, and the version of its format. Reading it needs no JAX."""

import json
from collections.abc import Mapping
from typing import Any

from etils import epath

from t5x_metrics._src.runs.config import (
    ARGUMENTS,
    ARGUMENTS_HEADER,
    CONFIG,
    CONFIG_HEADER,
    starts_with,
)
from t5x_metrics._src.runs.layout import CHECKPOINTS, PROGRESS

# Version 2 reads files in another order than version 1, saves other data positions, and has
# checksums. Version 3 marks an unfinished save, and records settings as values.
FORMAT_VERSION = 3
STAMP = "run.json"


def check_format(stored: Mapping[str, Any], path: epath.Path) -> None:
    if stored["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {stored['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade t5x_metrics."
        )


def is_training_run(folder: epath.Path) -> bool:
    """By its stamp, which another tool's `run.json` is not. If that is lost, by its other files."""
    stamp = read_json(folder / STAMP)
    if stamp is not None:
        if not isinstance(stamp, dict) or not isinstance(stamp.get("format_version"), int):
            return False
        is_newer = stamp["format_version"] > FORMAT_VERSION and "first_format_version" in stamp
        return is_newer or stamp.keys() <= {"format_version", "first_format_version"}
    if (folder / STAMP).exists() and starts_with(folder / ARGUMENTS, ARGUMENTS_HEADER):
        return True
    if (folder / STAMP).exists() and starts_with(folder / CONFIG, CONFIG_HEADER):
        return b"run_training" in (folder / CONFIG).read_bytes()
    steps = (folder / CHECKPOINTS).iterdir() if (folder / CHECKPOINTS).is_dir() else []
    headers = (read_json(step / PROGRESS) for step in steps)
    return any(isinstance(h, dict) and h.keys() >= {"format_version", "arrays"} for h in headers)


def read_json(path: epath.Path) -> Any:
    """`None` if it is missing or damaged."""
    try:
        return json.loads(path.read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, ValueError):
        return None


def read_stamp(folder: epath.Path) -> dict[str, int] | None:
    """`None` if it is missing or damaged. The checkpoints say all that it does."""
    stamp = read_json(folder / STAMP)
    if not isinstance(stamp, dict) or not isinstance(stamp.get("format_version"), int):
        return None
    check_format(stamp, folder)
    if stamp["format_version"] == 1:
        stamp["first_format_version"] = 1
    return stamp if stamp.get("first_format_version") in range(1, FORMAT_VERSION + 1) else None
