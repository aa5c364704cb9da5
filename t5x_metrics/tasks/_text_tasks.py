"""seqio tasks from pairs of texts, such as the rows of a user's file."""

import functools
import hashlib
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import seqio
import tensorflow as tf
from etils import epath

from t5x_metrics.tasks._tables import read_rows
from t5x_metrics.tasks._templates import check_template, fill
from t5x_metrics.tasks._text_metrics import MetricFn, metric_fns

_logger = logging.getLogger(__name__)
_FEATURES = ("inputs", "targets")
_LONGEST_BY_DEFAULT = 512  # What T5 was pretrained on.
Pairs = Sequence[tuple[str, str]]


class TextTask(seqio.Task):
    """A task whose examples are in memory, and are shuffled whole in every epoch."""

    def __init__(
        self,
        name: str,
        splits: Mapping[str, Pairs],
        vocabulary: seqio.Vocabulary,
        metrics: Sequence[str | MetricFn],
    ) -> None:
        self._pairs, self._vocabulary = splits, vocabulary
        self._token_counts = functools.cache(self._count_tokens)
        sizes = {split: len(pairs) for split, pairs in splits.items()}
        super().__init__(
            name,
            source=seqio.FunctionDataSource(self._dataset, list(splits), sizes),
            output_features={feature: seqio.Feature(vocabulary) for feature in _FEATURES},
            preprocessors=[seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim],
            metric_fns=metric_fns(metrics),
            shuffle_buffer_size=1,  # The source has shuffled already.
        )

    def packing_lengths(self, split: str) -> dict[str, int]:
        """Lengths that fit the longest example, in the ratio at which packing fills both."""
        counts = np.minimum(self._token_counts(split), _LONGEST_BY_DEFAULT)
        examples_per_row = (counts.max(axis=0) / counts.mean(axis=0)).max()
        lengths = np.ceil(examples_per_row * counts.mean(axis=0) / 8 - 1e-9) * 8
        return {
            k: min(int(n), _LONGEST_BY_DEFAULT) for k, n in zip(_FEATURES, lengths, strict=True)
        }

    def digest(self, split: str) -> str:
        return hashlib.sha256(repr(self._pairs[split]).encode()).hexdigest()

    def report_truncation(self, split: str, lengths: Mapping[str, int]) -> None:
        for feature, counts in zip(_FEATURES, self._token_counts(split).T, strict=True):
            if cut := int((counts > lengths.get(feature, np.inf)).sum()):
                _logger.warning(
                    "%d of %d %s in the %s data are cut to %d tokens; the longest has %d. "
                    "Raise TASK_FEATURE_LENGTHS to keep them whole.",
                    *(cut, len(counts), feature, split, lengths[feature], counts.max()),
                )

    def _count_tokens(self, split: str) -> np.ndarray:
        encode = self._vocabulary.encode
        return np.array([[len(encode(text)) + 1 for text in pair] for pair in self._pairs[split]])

    def _dataset(self, split: str, shuffle_files: bool, seed: int | None = None) -> tf.data.Dataset:
        pairs = tf.constant(self._pairs[split])
        indices = tf.data.Dataset.range(len(pairs))
        if shuffle_files:
            # A permutation drawn from a seed needs no buffer, so a saved position stays small.
            seeds = tf.data.Dataset.random(seed, rerandomize_each_iteration=True).batch(2).take(1)
            shuffle = functools.partial(
                tf.random.experimental.stateless_shuffle, tf.range(len(pairs))
            )
            indices = seeds.flat_map(lambda pair: tf.data.Dataset.from_tensor_slices(shuffle(pair)))
        return indices.map(lambda i: {"inputs": pairs[i, 0], "targets": pairs[i, 1]})


def file_task(
    vocabulary: seqio.Vocabulary,
    *,
    train_file: epath.PathLike | None = None,
    eval_file: epath.PathLike | None = None,
    input_template: str = "{inputs}",
    target_template: str = "{targets}",
    labels: Mapping[Any, str] | None = None,
    metrics: Sequence[str | MetricFn] = ("accuracy",),
) -> seqio.Task:
    """Makes a task from TSV, CSV or JSONL files, named after `eval_file` or else `train_file`.

    Args:
      vocabulary: tokenises both inputs and targets.
      train_file: becomes the split `train`.
      eval_file: becomes the split `validation`.
      input_template: text with column names in braces.
      target_template: likewise.
      labels: replaces each filled-in target by its entry here.
      metrics: "accuracy", "bleu", "log_likelihood", or seqio metric functions.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     file = pathlib.Path(folder, "dev.csv")
    ...     _ = file.write_text("inputs,targets\\nhello,hallo\\n")
    ...     task = file_task(seqio.ByteVocabulary(), eval_file=file)
    >>> task.name, task.splits
    ('dev', ('validation',))
    """
    check_template("INPUT_TEMPLATE", input_template)
    check_template("TARGET_TEMPLATE", target_template)
    if labels is not None and not isinstance(labels, Mapping):
        raise ValueError(f"LABELS must be a dict like {{'0': 'negative'}}, not {labels!r}.")
    metric_fns(metrics)
    files = {
        s: epath.Path(f) for s, f in {"train": train_file, "validation": eval_file}.items() if f
    }
    if not files:
        raise ValueError("A file task needs `train_file`, `eval_file` or both.")
    words = labels and {str(label): str(word) for label, word in labels.items()}
    splits = {s: _read_pairs(f, input_template, target_template, words) for s, f in files.items()}
    name = re.sub(r"[^\w.]", "_", list(files.values())[-1].stem)
    # Hooks and `keep_best` know the training metrics as the task `train`.
    return TextTask("train_file" if name == "train" else name, splits, vocabulary, metrics)


def _read_pairs(
    file: epath.Path, input_template: str, target_template: str, labels: Mapping[str, str] | None
) -> Pairs:
    pairs = []
    for line, row in read_rows(file):
        try:
            inputs = fill("INPUT_TEMPLATE", input_template, row)
            target = fill("TARGET_TEMPLATE", target_template, row).strip()
            if labels and target not in labels:
                raise ValueError(f"the target {target!r} is not among the LABELS {list(labels)}.")
        except ValueError as error:
            raise ValueError(f"{file}, line {line}: {error}") from error
        pairs.append((inputs, labels[target] if labels else target))
    _logger.info("Read %d rows from %s.", len(pairs), file)
    if empty := sum(not target for _, target in pairs):
        _logger.warning("%d row(s) of %s have an empty target.", empty, file)
    return pairs
