"""seqio tasks from pairs of texts, such as the rows of a user's file."""

import collections
import logging
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from t5x_metrics._src.data.files.examples import ExampleReader
from t5x_metrics._src.data.files.tables import File, Table
from t5x_metrics._src.interop.seqio.packing import CHUNK
from t5x_metrics._src.interop.seqio.spool import Spool
from t5x_metrics._src.scoring.metric_functions import MetricFn, check_targets, metric_fns

_logger = logging.getLogger(__name__)
_FEATURES = ("inputs", "targets")
_LONGEST_BY_DEFAULT = 512  # What T5 was pretrained on.
_TEXTS_AT_ONCE = 1024


class TextTask(seqio.Task):
    """A task that reads its examples once, keeps them on disk, and shuffles them in each epoch."""

    def __init__(
        self,
        name: str,
        splits: Mapping[str, Iterable[tuple[str, str]]],
        vocabulary: seqio.Vocabulary,
        metrics: Sequence[str | MetricFn],
        labels: Collection[str] = (),
    ) -> None:
        self._spools = {split: Spool(pairs) for split, pairs in splits.items()}
        if "validation" in splits and metrics:
            blocks = self._spools["validation"].texts()
            check_targets(metrics, [text.decode() for _, targets in blocks for text in targets])
        self._vocabulary = vocabulary
        self._counted: dict[str, list[collections.Counter[int]]] = {}
        sizes = {split: spool.size for split, spool in self._spools.items()}
        super().__init__(
            name,
            source=seqio.FunctionDataSource(self._dataset, list(splits), sizes),
            output_features={feature: seqio.Feature(vocabulary) for feature in _FEATURES},
            preprocessors=[seqio.preprocessors.tokenize, seqio.preprocessors.append_eos_after_trim],
            metric_fns=metric_fns(metrics, labels),
            shuffle_buffer_size=1,  # The source has shuffled already.
        )

    def padded(
        self, lengths: Mapping[str, int], split: str, seed: int, shard: seqio.ShardInfo
    ) -> tf.data.Dataset:
        """The endless shuffled examples of `get_dataset`, padded, but tokenised in chunks."""

        def encode(texts: tf.Tensor, length: int) -> tf.Tensor:
            tokens = self._encode_tf(texts)[:, : length - 1]
            ends = tf.fill([CHUNK, 1], self._vocabulary.eos_id)
            return tf.concat([tokens, ends], axis=1).to_tensor(shape=[CHUNK, length])

        examples = self._spools[split].shuffled(seed).shard(shard.num_shards, shard.index).repeat()
        chunks = examples.batch(CHUNK, drop_remainder=True)
        return chunks.map(lambda x: {k: encode(x[k], lengths[k]) for k in _FEATURES}).unbatch()

    def packing_lengths(self, split: str) -> dict[str, int]:
        """Lengths that fit the longest example, in the ratio at which packing fills both."""
        means, longest = [], []
        for counts in self._token_counts(split):
            capped = np.minimum(list(counts), _LONGEST_BY_DEFAULT)
            means.append(np.average(capped, weights=list(counts.values())))
            longest.append(capped.max())
        examples_per_row = np.divide(longest, means).max()
        lengths = np.ceil(examples_per_row * np.array(means) / 8 - 1e-9) * 8
        return {
            k: min(int(n), _LONGEST_BY_DEFAULT) for k, n in zip(_FEATURES, lengths, strict=True)
        }

    def digest(self, split: str) -> str:
        return self._spools[split].digest

    def report_truncation(self, split: str, lengths: Mapping[str, int]) -> None:
        size = self._spools[split].size
        # A task is named after what it is evaluated on, and a mixture evaluates several.
        data = f"{split} data" if split == "train" else f"{split} data of {self.name!r}"
        for feature, counts in zip(_FEATURES, self._token_counts(split), strict=True):
            limit = lengths.get(feature, np.inf)
            if cut := sum(rows for tokens, rows in counts.items() if tokens > limit):
                _logger.warning(
                    "%d of %d %s in the %s are cut to %d tokens; the longest has %d. "
                    "Raise TASK_FEATURE_LENGTHS to keep them whole.",
                    *(cut, size, feature, data, limit, max(counts)),
                )
            else:
                _logger.info("0 of %d %s in the %s are cut.", size, feature, data)

    def _token_counts(self, split: str) -> list[collections.Counter[int]]:
        """For each feature, how many examples have each number of tokens, with the EOS."""
        if split not in self._counted:
            counts = [collections.Counter[int]() for _ in _FEATURES]
            for block in self._spools[split].texts():
                for counter, texts in zip(counts, block, strict=True):
                    for start in range(0, len(texts), _TEXTS_AT_ONCE):
                        batch = self._encode(texts[start : start + _TEXTS_AT_ONCE])
                        counter.update(len(tokens) + 1 for tokens in batch)
            self._counted[split] = counts
        return self._counted[split]

    def _encode(self, batch: list[bytes]) -> Iterable[Sequence[int]]:
        texts = [text.decode() for text in batch]
        if type(self._vocabulary) is seqio.SentencePieceVocabulary:  # It alone takes a batch.
            return self._vocabulary.tokenizer.encode(texts)
        return map(self._vocabulary.encode, texts)

    def _encode_tf(self, texts: tf.Tensor) -> tf.RaggedTensor:
        vocabulary = self._vocabulary
        if type(vocabulary) is seqio.SentencePieceVocabulary or hasattr(vocabulary, "_batched"):
            return vocabulary.encode_tf(texts)
        return tf.map_fn(
            lambda text: tf.cast(vocabulary.encode_tf(text), tf.int32),
            texts,
            fn_output_signature=tf.RaggedTensorSpec([None], tf.int32, ragged_rank=0),
        )

    def _dataset(self, split: str, shuffle_files: bool, seed: int | None = None) -> tf.data.Dataset:
        spool = self._spools[split]
        return spool.shuffled(seed) if shuffle_files else spool.in_order()


def file_task(
    vocabulary: seqio.Vocabulary,
    *,
    train_file: File | None = None,
    eval_file: File | None = None,
    input_template: str = "{inputs}",
    target_template: str | None = "{targets}",
    labels: Mapping[Any, str] | None = None,
    metrics: Sequence[str | MetricFn] = ("accuracy",),
    columns: Sequence[str] | None = None,
) -> seqio.Task:
    """Makes a task from files, named after `eval_file` or else `train_file`.

    A file is TSV, CSV, JSONL, Parquet, a `.txt` file of inputs, or a pair of line-aligned text
    files `[inputs, targets]`. Every row is checked here, and none is held in memory.

    Args:
      vocabulary: tokenises both inputs and targets.
      train_file: becomes the split `train`.
      eval_file: becomes the split `validation`.
      input_template: text with column names in braces.
      target_template: likewise; with `None`, every target is empty.
      labels: replaces each filled-in target by its entry here.
      metrics: names such as "accuracy", "f1" and "bleu", or seqio metric functions.
      columns: the column names of TSV and CSV files that have no header.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     file = pathlib.Path(folder, "dev.csv")
    ...     _ = file.write_text("inputs,targets\\nhello,hallo\\n")
    ...     task = file_task(seqio.ByteVocabulary(), eval_file=file)
    >>> task.name, task.splits
    ('dev', ('validation',))
    """
    reader = ExampleReader(input_template, target_template, labels, columns)
    metric_fns(metrics)  # A misspelt name should not wait for a long read.
    tables = {s: Table(f) for s, f in {"train": train_file, "validation": eval_file}.items() if f}
    if not tables:
        raise ValueError("A file task needs `train_file`, `eval_file` or both.")
    if columns and not any(table.is_delimited for table in tables.values()):
        raise ValueError("COLUMNS applies to TSV and CSV files, and there is none. Unset it.")
    splits = {split: reader.read(table) for split, table in tables.items()}
    name = re.sub(r"[^\w.]", "_", list(tables.values())[-1].stem)
    words = list(map(str, (labels or {}).values()))
    # Hooks and `keep_best` know the training metrics as the task `train`.
    return TextTask("train_file" if name == "train" else name, splits, vocabulary, metrics, words)
