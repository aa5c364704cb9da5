"""Reads a run's folder, which may be live or killed, and changes nothing in it."""

import os
import re
from collections.abc import Mapping

from etils import epath

from t5x_metrics._src.base.json_lines import read_scalars
from t5x_metrics._src.runs.folder import CONFIG, bindings_of, check_stamp, is_training_run
from t5x_metrics._src.runs.layout import (
    INFERENCE_EVAL,
    METRICS,
    SEQIO_METRICS,
    TRAIN,
    TRAINING_EVAL,
)

ByStep = dict[int, dict[str, float]]


class Run:
    """A training or evaluation folder, at the step after its `@` or else the last evaluated one.

    Attributes:
      losses: by task and step, the values of loss evaluation.
      inferences: likewise, of inference evaluation.
      step: `None` if nothing was evaluated.
    """

    def __init__(self, path: epath.PathLike) -> None:
        self.name = os.fspath(path)
        at = None if epath.Path(path).exists() else re.fullmatch(r"(.+)@(\d+)", self.name)
        self.folder = folder = epath.Path(at[1] if at else path)
        if is_training_run(folder):
            check_stamp(folder)
        elif not any((folder / name).is_dir() for name in (TRAIN, TRAINING_EVAL, INFERENCE_EVAL)):
            raise ValueError(
                f"{folder} {'holds no run' if folder.exists() else 'does not exist'}. Give a "
                "MODEL_DIR or an EVAL_OUTPUT_DIR, or one of its steps as in runs/a@100."
            )
        self.losses = _read_tasks(folder / TRAINING_EVAL)
        self.inferences = _read_tasks(folder / INFERENCE_EVAL)
        steps = sorted(
            {s for by_step in (self.inferences or self.losses).values() for s in by_step}
        )
        self.step = int(at[2]) if at else max(steps, default=None)
        if at and self.step not in steps:
            known = f"The evaluated steps are {steps}." if steps else "It has no evaluation."
            raise ValueError(f"{folder} was not evaluated at step {self.step}. {known}")

    def at_step(self, by_task: Mapping[str, ByStep]) -> dict[str, dict[str, float]]:
        return {task: rows[self.step] for task, rows in by_task.items() if self.step in rows}

    def bindings(self) -> dict[str, str]:
        config = self.folder / CONFIG
        return bindings_of(config.read_text()) if config.exists() else {}


def _read_tasks(folder: epath.Path) -> dict[str, ByStep]:
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    files = {path.name: path / METRICS for path in paths if path.is_dir()}
    # seqio's file is there whichever writers a run has.
    suffix = SEQIO_METRICS
    files |= {path.name.removesuffix(suffix): path for path in paths if path.name.endswith(suffix)}
    tasks = {task: dict(sorted(dict(read_scalars(file)).items())) for task, file in files.items()}
    return {task: by_step for task, by_step in tasks.items() if by_step}
