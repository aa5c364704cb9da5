"""Reads JSONL logs, and drops rows from them. A kill may have cut the last one short."""

import json
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from etils import epath

from t5x_metrics._src.base.files import write_atomically

METRICS = "metrics.jsonl"  # A log's name in its folder.
_NON_FINITE = ("NaN", "Infinity", "-Infinity")


def read_rows(path: epath.Path) -> Iterator[dict[str, Any]]:
    """Passes over a last line that is still being written, or that a kill cut short."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        for number, line in enumerate(lines, 1):
            try:
                row = json.loads(line)
            except ValueError:
                row = None
            if isinstance(row, dict):
                yield row
            elif _is_whole(line):
                raise ValueError(f"{path}, line {number}, is not a JSON object. Mend or remove it.")


def read_scalars(path: epath.Path) -> Iterator[tuple[int, dict[str, float]]]:
    for row in read_rows(path):
        step = row.pop("step", None)
        if not isinstance(step, int):
            raise ValueError(f"{path} has a row without a step. Mend or remove it.")
        yield step, {tag: float(value) for tag, value in row.items() if is_number(value)}


def is_number(value: Any) -> bool:
    return isinstance(value, float | int) or value in _NON_FINITE


def keep_rows(path: epath.Path, keep: Callable[[int], bool]) -> list[bytes]:
    """Drops the rows whose step is not to be kept, and a last one that a kill cut short."""
    if not path.exists():
        return []
    lines = path.read_bytes().splitlines(keepends=True)
    kept = []
    for number, line in enumerate(lines, 1):
        try:
            if keep(json.loads(line)["step"]):
                kept.append(line.rstrip() + b"\n")
        except (ValueError, KeyError, TypeError):
            if _is_whole(line):
                raise ValueError(
                    f"{path}, line {number}, is not a row of metrics. Mend or remove that line."
                ) from None
    if kept != lines:
        write_atomically(path, b"".join(kept))
    return kept


def _is_whole(line: bytes) -> bool:
    """Whether a line has content, and was written to its end."""
    return bool(line.strip()) and line.endswith(b"\n")


def spell_non_finite(value: Any) -> Any:
    """Replaces NaN and infinities by their names, throughout dicts and lists."""
    if isinstance(value, Mapping):
        return {key: spell_non_finite(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [spell_non_finite(part) for part in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value
