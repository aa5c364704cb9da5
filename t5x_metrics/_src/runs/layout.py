"""The names in a run's folder. Users' stored runs depend on them."""

from etils import epath

from t5x_metrics._src.base import json_lines

TRAIN, TRAINING_EVAL, INFERENCE_EVAL = "train", "training_eval", "inference_eval"
METRICS = json_lines.METRICS  # In each of the folders above, or of their tasks.
SEQIO_METRICS = f"-{METRICS}"  # After a task's name.
CHECKPOINTS, MODEL = "checkpoints", "model"
PROGRESS = "progress.json"  # In a checkpoint, what makes it whole.
STATE = "state"  # In a checkpoint, the arrays.
ASIDE = "aside"  # What would otherwise have been overwritten or removed.
# What `eval` or `infer` has computed, until it ends. In a checkpoint, the mark of a save under way.
UNFINISHED = "unfinished"


def examples_file(run: epath.Path, task: str, step: int) -> epath.Path:
    """Where seqio writes a row for each example."""
    return run / INFERENCE_EVAL / f"{task}-{step:06}.jsonl"


def predictions_file(folder: epath.Path, task: str) -> epath.Path:
    """Where `infer` writes a row for each example."""
    return folder / f"{task}-predict.jsonl"
