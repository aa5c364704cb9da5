"""Reads what runs wrote, with a strict JSON parser and with TensorBoard's own reader."""

import json
import pathlib

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def read_jsonl(path):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    lines = pathlib.Path(path).read_text().splitlines()
    return [json.loads(line, parse_constant=refuse) for line in lines]


def rows(run_dir, collection="train"):
    return read_jsonl(pathlib.Path(run_dir, collection, "metrics.jsonl"))


def without_timing(logged):
    return [{k: v for k, v in row.items() if not k.startswith("timing/")} for row in logged]


def events(log_dir):
    # Without purging, so that a step written twice shows twice.
    guidance = dict.fromkeys(["scalars", "histograms", "images", "tensors"], 0)
    return EventAccumulator(str(log_dir), guidance, purge_orphaned_data=False).Reload()


def curve(log_dir, tag):
    return [(event.step, event.value) for event in events(log_dir).Scalars(tag)]


def saved_steps(run_dir):
    names = [path.name for path in pathlib.Path(run_dir, "checkpoints").iterdir()]
    return sorted(int(name) for name in names if name != "base")


def contents(folder):
    files = [path for path in pathlib.Path(folder).rglob("*") if path.is_file()]
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in files}


def assert_same_rows(ours, theirs, rel):
    """Floats may differ by rounding, and all else must be equal."""
    for our_row, their_row in zip(ours, theirs, strict=True):
        assert our_row == {
            key: pytest.approx(value, rel=rel) if isinstance(value, float) else value
            for key, value in their_row.items()
        }
