"""Trains the demo under several splits, and prints how far each ends from the unsplit run.

Run it with:  python benchmarks/split_independence.py STEPS
"""

import json
import os
import pathlib
import subprocess
import sys
import tempfile

import jax
import numpy as np

from t5x_metrics import models

SPLITS = [(1, 1, 4), (4, 1, 4), (2, 2, 4), (1, 4, 4)]  # Data axis, model axis, microbatches.


def train(folder, steps, data, model, microbatches):
    macros = {
        "MODEL_DIR": folder,
        "TRAIN_STEPS": steps,
        "STATS_PERIOD": 10,
        "DROPOUT_RATE": 0.0,
        "EVAL_SPLIT": None,
        "NUM_PARTITIONS": model,
        "NUM_MICROBATCHES": microbatches,
    }
    command = [sys.executable, "-m", "t5x_metrics", "train", "--gin_file=demo.gin"]
    command += [f"--gin.{name}={value}" for name, value in macros.items()]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(data * model)}
    subprocess.run(command, env=environment, check=True, stdout=subprocess.DEVNULL)
    rows = pathlib.Path(folder, "train/metrics.jsonl").read_text().splitlines()
    params = np.concatenate([x.ravel() for x in jax.tree.leaves(models.load_variables(folder))])
    return np.array([json.loads(row)["loss"] for row in rows]), params


def main(steps):
    with tempfile.TemporaryDirectory() as folder:
        losses, params = train(f"{folder}/unsplit", steps, 1, 1, 1)
        for index, split in enumerate(SPLITS):
            other_losses, other_params = train(f"{folder}/{index}", steps, *split)
            print(
                "mesh {}x{}, {} microbatches:".format(*split),
                f"losses within {abs(other_losses / losses - 1).max():.1e} relative,",
                f"parameters within {abs(other_params - params).max():.1e} absolute",
            )


if __name__ == "__main__":
    main(int(sys.argv[1]))
