"""Reads JSONL logs, and drops rows from them. A kill may have cut the last one short."""

import json
import logging
import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from etils import epath

from t5x_metrics._src.base.files import write_atomically

_logger = logging.getLogger(__name__)
METRICS = "metrics.jsonl"  # A log's name in its folder.
_NON_FINITE = ("NaN", "Infinity", "-Infinity")


def read_rows(path: epath.Path, *, is_finished: bool = False) -> Iterator[dict[str, Any]]:
    """Passes over a last line that a kill cut short, unless the file should be finished."""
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
            elif is_finished and line.strip():
                raise ValueError(f"{path} is cut short. Restore it from a copy, or make it again.")


def read_scalars(path: epath.Path) -> Iterator[tuple[int, dict[str, float]]]:
    for row in read_rows(path):
        step = row.pop("step", None)
        if not isinstance(step, int):
            raise ValueError(f"{path} has a row without a step. Mend or remove it.")
        yield step, {tag: float(value) for tag, value in row.items() if is_number(value)}


def is_number(value: Any) -> bool:
    return isinstance(value, float | int) or value in _NON_FINITE


def keep_rows(path: epath.Path, keep: Callable[[int], bool]) -> list[bytes]:
    """Drops the rows whose step is not to be kept, and a last one that a kill cut short.

    A damaged line moves to a file beside the log, with a warning.
    """
    if not path.exists():
        return []
    lines = path.read_bytes().splitlines(keepends=True)
    kept = []
    damaged = {}
    for number, line in enumerate(lines, 1):
        step = step_of(line)
        if step is None and _is_whole(line):
            damaged[number] = line
        elif step is not None and keep(step):
            kept.append(line.rstrip() + b"\n")
    if damaged:
        _set_lines_aside(path, damaged)
    if kept != lines:
        write_atomically(path, b"".join(kept))
    return kept


def step_of(line: bytes) -> int | None:
    """`None` if the line is no row of a log."""
    try:
        step = json.loads(line)["step"]
    except (ValueError, KeyError, TypeError):
        return None
    return step if isinstance(step, int) else None


def _set_lines_aside(path: epath.Path, lines: Mapping[int, bytes]) -> None:
    aside = path.with_name(f"{path.name}.damaged")
    earlier = aside.read_bytes() if aside.exists() else b""
    write_atomically(aside, earlier + b"".join(lines.values()))
    _logger.warning(
        "%s is damaged: %d line(s), first line %d, are no rows of metrics. They are now in %s. "
        "Mend them and put them back, or the log lacks their steps.",
        path,
        len(lines),
        min(lines),
        aside,
    )


def _is_whole(line: bytes) -> bool:
    """Whether a line has content, and was written to its end."""
    return bool(line.strip()) and line.endswith(b"\n")


def spell_non_finite(value: Any) -> Any:
    """Replaces NaN and infinities by their names, throughout dicts and lists."""
    if isinstance(value, str):  # Most values are, and the test for a `Mapping` is slow.
        return value
    if isinstance(value, Mapping):
        return {key: spell_non_finite(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [spell_non_finite(part) for part in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value
