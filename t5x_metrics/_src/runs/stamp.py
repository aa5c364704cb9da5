"""What marks a folder as a run's, and the version of its format. Reading it needs no JAX."""

import json
from collections.abc import Mapping
from typing import Any

from etils import epath

# Version 2 reads files in another order than version 1, and saves other data positions.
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


def check_stamp(folder: epath.Path) -> None:
    check_format(json.loads((folder / STAMP).read_text()), folder)
