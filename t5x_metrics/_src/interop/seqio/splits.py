"""A split's examples as evaluation and inference read them, and their lengths."""

import inspect
from collections.abc import Collection, Iterable, Mapping

import numpy as np
import seqio
import tensorflow as tf

from t5x_metrics._src.interop.seqio.text_tasks import TextTask


def read_examples(
    task: seqio.Task, split: str, lengths: Mapping[str, int] | None, cap: int | None, cached: bool
) -> tf.data.Dataset:
    preprocessors = task.preprocessors
    parameters = [inspect.signature(p).parameters.get("sequence_length") for p in preprocessors]
    if not lengths and any(p and p.default is p.empty for p in parameters):
        raise ValueError(f"The preprocessors of {task.name!r} need TASK_FEATURE_LENGTHS. Set it.")
    if isinstance(task, TextTask) and lengths:
        task.report_truncation(split, lengths)
    # The seed is `seqio.Evaluator`'s, so that both kinds of evaluation see the same examples.
    return task.get_dataset(lengths, split, cached, shuffle=False, seed=42).take(cap or -1)


def measure(
    dataset: tf.data.Dataset, features: Collection[str], name: str, split: str
) -> dict[str, np.ndarray]:
    """Returns every example's length, by feature."""
    sizes = dataset.map(lambda example: {k: tf.shape(example[k])[0] for k in features})
    chunks = list(sizes.batch(65536).as_numpy_iterator())
    if not chunks:
        raise ValueError(f"The split {split!r} of {name!r} has no examples.")
    return {k: np.concatenate([chunk[k] for chunk in chunks]) for k in features}


def longest(measured: Iterable[Mapping[str, np.ndarray]]) -> dict[str, int]:
    found: dict[str, int] = {}
    for sizes in measured:
        found = {k: max(found.get(k, 1), int(n.max())) for k, n in sizes.items()}
    return found


def room_for(length: int) -> int:
    """The default limit on a prediction that is expected to have at most about `length` tokens."""
    return 2 * length + 8
