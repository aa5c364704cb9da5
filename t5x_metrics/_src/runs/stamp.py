"""What marks a folder as a run's, and the version of its format. Reading it needs no JAX."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from etils import epath

_logger = logging.getLogger(__name__)
# Version 2 reads files in another order than version 1, saves other data positions, and has
# checksums.
FORMAT_VERSION = 2
STAMP = "run.json"


def check_format(stored: Mapping[str, Any], path: epath.Path) -> None:
    if stored["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {stored['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}. Upgrade t5x_metrics."
        )


def is_training_run(folder: epath.Path) -> bool:
    return (folder / STAMP).exists()


def read_stamp(folder: epath.Path) -> dict[str, int] | None:
    """`None` if it is missing or damaged. The checkpoints say all that it does."""
    try:
        stamp = json.loads((folder / STAMP).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if not isinstance(stamp, dict) or not isinstance(stamp.get("format_version"), int):
        return None
    check_format(stamp, folder)
    if stamp["format_version"] == 1:
        stamp["first_format_version"] = 1
    return stamp if stamp.get("first_format_version") in range(1, FORMAT_VERSION + 1) else None


def check_stamp(folder: epath.Path) -> None:
    if read_stamp(folder) is None:
        _logger.warning("%s is damaged. `train` writes it again; nothing is lost.", folder / STAMP)
