"""The names in a run's folder, and its stamp. Users' stored runs depend on both."""

import json
from collections.abc import Mapping
from typing import Any

from etils import epath

from t5x_metrics._src.base import json_lines, migration
from t5x_metrics._src.runs.config import (
    ARGUMENTS,
    ARGUMENTS_HEADER,
    CONFIG,
    CONFIG_HEADER,
    starts_with,
)

TRAIN, TRAINING_EVAL, INFERENCE_EVAL = "train", "training_eval", "inference_eval"
METRICS = json_lines.METRICS  # In each of the folders above, or of their tasks.
SEQIO_METRICS = f"-{METRICS}"  # After a task's name.
CHECKPOINTS, MODEL = "checkpoints", "model"
PROGRESS = "progress.json"  # In a checkpoint, what makes it whole.
STATE = "state"  # In a checkpoint, the arrays.
ASIDE = "aside"  # What would otherwise have been overwritten or removed.
# What `eval` or `infer` has computed, until it ends. In a checkpoint, the mark of a save under way.
UNFINISHED = "unfinished"
VALUES = ".scorer-values"  # In there, after a task's name.
# Version 2 reads files in another order than version 1, saves other data positions, and has
# checksums. Version 3 marks an unfinished save, and records settings as values.
FORMAT_VERSION = 3
STAMP = "run.json"
RECORD = "results.json"  # What the results of `eval`, `infer` or `score` are of.


def examples_file(run: epath.Path, task: str, step: int) -> epath.Path:
    """Where seqio writes a row for each example."""
    return run / INFERENCE_EVAL / f"{task}-{step:06}.jsonl"


def predictions_file(folder: epath.Path, task: str) -> epath.Path:
    """Where `infer` writes a row for each example."""
    return folder / f"{task}-predict.jsonl"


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
    stamp = migration.run_stamp(stamp)
    return stamp if stamp.get("first_format_version") in range(1, FORMAT_VERSION + 1) else None
