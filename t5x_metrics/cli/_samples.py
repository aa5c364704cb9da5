"""Shows a few of an evaluation's predictions."""

import contextlib
import itertools
import json
import textwrap
from collections.abc import Sequence

import jax
from etils import epath

from t5x_metrics.summaries._console import print_line, print_table
from t5x_metrics.summaries._logs import INFERENCE_EVAL


def print_samples(folder: epath.Path, tasks: Sequence[str], step: int) -> None:
    rows = []
    for task in tasks[:4] if jax.process_index() == 0 else []:
        path = folder / INFERENCE_EVAL / f"{task}-{step:06}.jsonl"
        with path.open() if path.exists() else contextlib.nullcontext([]) as lines:
            for row in map(json.loads, itertools.islice(lines, 4)):
                if "prediction" in row:
                    cells = (
                        row["input"].get("inputs_pretokenized", ""),
                        row.get("target", ""),
                        row["prediction"],
                    )
                    rows.append([textwrap.shorten(str(c), 60, placeholder="...") for c in cells])
    if rows:
        print_table(["input", "target", "prediction"], rows)
    print_line(f"Results are in {folder}.")
