"""Shows a few of an evaluation's predictions."""

import itertools
from collections.abc import Sequence

import jax
from etils import epath

from t5x_metrics._src.base.console import print_line, print_table
from t5x_metrics._src.base.json_lines import read_rows
from t5x_metrics._src.runs.layout import examples_file
from t5x_metrics._src.writers.format import shorten


def print_samples(folder: epath.Path, tasks: Sequence[str], step: int) -> None:
    if jax.process_index() != 0:
        return
    rows = []
    for task in tasks[:4]:
        for row in itertools.islice(read_rows(examples_file(folder, task, step)), 4):
            if "prediction" in row:
                shown = row["input"].get("inputs_pretokenized", ""), row.get("target", "")
                cells = map(str, (*shown, row["prediction"]))
                rows.append([shorten(" ".join(cell.split()), 56) for cell in cells])
    if any(row[0] for row in rows):
        print_table(["input", "target", "prediction"], rows)
    elif rows:  # `score` needs no inputs.
        print_table(["target", "prediction"], [row[1:] for row in rows])
    print_line(f"Results are in {folder}.")
