"""seqio tasks from pairs of texts, such as the rows of a user's file."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import seqio
import tensorflow as tf

from t5x_metrics._src.data import source
from t5x_metrics._src.data.encoders import Apart
from t5x_metrics._src.data.files.fields import Template
from t5x_metrics._src.data.files.pairs import PairReader
from t5x_metrics._src.data.files.splits import VALIDATION, FileSplits
from t5x_metrics._src.data.files.tables import File, Table
from t5x_metrics._src.data.tokenized import Reading
from t5x_metrics._src.interop.seqio.packing import CHUNK
from t5x_metrics._src.interop.seqio.stored_texts import StoredTexts
from t5x_metrics._src.scoring.own_functions import MetricFn
from t5x_metrics._src.scoring.scorer import Scorer, metric_fns

_TEXTS_AT_ONCE = 1024


class TextTask(seqio.Task):
    """A task that reads its examples once, keeps them on disk, and shuffles them in each epoch."""

    macros: dict[str, object]  # Of a task of files, for a run's record.
    closing_tokens = 0  # That INPUT_TEMPLATE writes after its last column. A cut spares them.
    shortest_inputs: Mapping[str, int] = {}  # By split, the least that keeps every template whole.

    def __init__(
        self,
        name: str,
        splits: Mapping[str, Iterable[tuple[str, str]]],
        vocabulary: seqio.Vocabulary,
        metrics: Sequence[str | MetricFn],
        labels: Collection[str] = (),
    ) -> None:
        self._texts = {split: StoredTexts(pairs) for split, pairs in splits.items()}
        if "validation" in splits and metrics:
            blocks = self._texts["validation"].texts()
            Scorer(metrics).check_targets(text.decode() for _, texts in blocks for text in texts)
        self._vocabulary = vocabulary
        self._counted: dict[str, source.LengthCounts] = {}
        self._metrics, self._labels = metrics, labels
        sizes = {split: stored.size for split, stored in self._texts.items()}
        super().__init__(
            name,
            source=seqio.FunctionDataSource(self._dataset, list(splits), sizes),
            output_features={name: seqio.Feature(vocabulary) for name in source.FEATURES},
            preprocessors=[seqio.preprocessors.tokenize, self._append_eos],
            metric_fns=metric_fns(metrics, labels),
            shuffle_buffer_size=1,  # The source has shuffled already.
        )

    def asking_for_less(self, *, can_score: bool) -> seqio.Task:
        """The same task, which predicts only if its metrics need that or there are none."""
        offered = ["score"] if can_score else []
        if not self._metrics:
            offered.append("prediction")
        return seqio.Task(
            self.name,
            source=self.source,
            output_features=self.output_features,
            preprocessors=self.preprocessors,
            metric_fns=metric_fns(self._metrics, self._labels, offered),
        )

    def padded(
        self, lengths: Mapping[str, int], split: str, seed: int, shard: seqio.ShardInfo
    ) -> tf.data.Dataset:
        """The endless shuffled examples of `get_dataset`, padded, but tokenised in chunks."""

        def encode(name: str, texts: tf.Tensor) -> tf.Tensor:
            tokens, length = self._encode_tf(texts), lengths[name]
            if name == "inputs":
                sizes = tf.cast(tokens.row_lengths(), tf.int32)[:, None]
                tokens = tf.ragged.boolean_mask(
                    tokens, self._is_kept(tf.ragged.range(sizes[:, 0]), sizes, length)
                )
            ends = tf.fill([CHUNK, 1], self._vocabulary.eos_id)
            return tf.concat([tokens, ends], axis=1).to_tensor(shape=[CHUNK, length])

        examples = self._texts[split].shuffled(seed).shard(shard.num_shards, shard.index).repeat()
        chunks = examples.batch(CHUNK, drop_remainder=True)
        return chunks.map(lambda x: {k: encode(k, x[k]) for k in source.FEATURES}).unbatch()

    def _append_eos(
        self, dataset: tf.data.Dataset, sequence_length: Mapping[str, int] | None = None
    ) -> tf.data.Dataset:
        """seqio trims the targets afterwards, so one that is cut has no EOS."""

        def append(example: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
            if length := (sequence_length or {}).get("inputs"):
                size = tf.size(example["inputs"])
                example["inputs"] = example["inputs"][self._is_kept(tf.range(size), size, length)]
            return seqio.preprocessors.append_eos_after_trim_impl(example, self.output_features)

        return seqio.map_over_dataset(append)(dataset)

    def _is_kept(self, positions: Any, size: tf.Tensor, length: int) -> Any:
        """Of an input of `size` tokens, which with its EOS may have `length`."""
        closing = self.closing_tokens
        return (positions < length - 1 - closing) | (positions >= size - closing)

    def training_lengths(self, split: str) -> dict[str, int]:
        return source.training_lengths(self._length_counts(split))

    def digest(self, split: str) -> str:
        return self._texts[split].digest

    def report_truncation(self, split: str, lengths: Mapping[str, int]) -> None:
        """Refuses to cut through INPUT_TEMPLATE."""
        counts, least = self._length_counts(split), self.shortest_inputs.get(split, 0)
        if lengths.get("inputs", least) < min(least, max(counts["inputs"])):
            raise ValueError(
                f"Inputs of {lengths['inputs']} tokens would cut through the template of "
                f"{self.name!r}, since a seqio task cuts only its last column. Raise the 'inputs' "
                f"of `lengths` (TASK_FEATURE_LENGTHS) to {least}, or put the long column last."
            )
        source.report_truncation(counts, lengths, split, self.name)

    def _length_counts(self, split: str) -> source.LengthCounts:
        if split not in self._counted:
            self._counted[split] = source.count_lengths(self._lengths(split))
        return self._counted[split]

    def _lengths(self, split: str) -> Iterator[np.ndarray]:
        """Yields `[examples, 2]` counts of tokens, with the EOS."""
        for block in self._texts[split].texts():
            inputs, _ = block
            for start in range(0, len(inputs), _TEXTS_AT_ONCE):
                sides = [self._encode(texts[start : start + _TEXTS_AT_ONCE]) for texts in block]
                yield np.array([[len(ids) + 1 for ids in side] for side in sides]).T

    def _encode(self, batch: list[bytes]) -> Iterable[Sequence[int]]:
        texts = [text.decode() for text in batch]
        if type(self._vocabulary) is seqio.SentencePieceVocabulary:  # It alone takes a batch.
            return self._vocabulary.tokenizer.encode(texts)
        return map(self._vocabulary.encode, texts)

    def _encode_tf(self, texts: tf.Tensor) -> tf.RaggedTensor:
        vocabulary = self._vocabulary
        if type(vocabulary) is seqio.SentencePieceVocabulary or hasattr(
            vocabulary, "takes_batches"
        ):
            return vocabulary.encode_tf(texts)
        return tf.map_fn(
            lambda text: tf.cast(vocabulary.encode_tf(text), tf.int32),
            texts,
            fn_output_signature=tf.RaggedTensorSpec([None], tf.int32, ragged_rank=0),
        )

    def _dataset(self, split: str, shuffle_files: bool, seed: int | None = None) -> tf.data.Dataset:
        stored = self._texts[split]
        return stored.shuffled(seed) if shuffle_files else stored.in_order()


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
    records: str | None = None,
    encoding: str | None = None,
) -> seqio.Task:
    """Makes a task from files, named after `eval_file` or else `train_file`.

    A file is TSV, CSV, JSON, JSONL, Parquet, a workbook, a `.txt` file of inputs, a folder or glob
    of shards, or a pair of line-aligned text files `[inputs, targets]`. Every row is checked here,
    and none is held in memory.

    Args:
      vocabulary: tokenises both inputs and targets.
      train_file: becomes the split `train`.
      eval_file: becomes the split `validation`.
      input_template: text with column names in braces.
      target_template: likewise; with `None`, every target is empty.
      labels: replaces each filled-in target by its entry here.
      metrics: names such as "accuracy", "f1" and "bleu", or seqio metric functions.
      columns: the column names of TSV and CSV files that have no header.
      records: the path to the rows of a JSON document, such as "data[].paragraphs[].qas[]".
      encoding: of text files that are not Unicode.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     file = pathlib.Path(folder, "dev.csv")
    ...     _ = file.write_text("inputs,targets\\nhello,hallo\\n")
    ...     task = file_task(seqio.ByteVocabulary(), eval_file=file)
    >>> task.name, task.splits
    ('dev', ('validation',))
    """
    reader = PairReader(
        input_template, target_template, labels, columns, records=records, encoding=encoding
    )
    metric_fns(metrics)  # A misspelt name should not wait for a long read.
    files = FileSplits(train_file, eval_file, reader)

    closing = _closing_tokens(input_template, vocabulary)
    shortest = dict.fromkeys(files.tables, closing + 2 if closing else 0)

    def texts(split: str, table: Table) -> Iterator[tuple[str, str]]:
        for part in Reading(table, reader, Apart(vocabulary)).parts():
            for pair, _ in part:
                if split == VALIDATION and len(pair.references) > 1:
                    cause = "a seqio task takes one reference. Add [0] to the target's list."
                    raise table.fault(pair.place, cause)
                if pair.column_spans and (start := pair.column_spans[-1][0]):
                    size = len(vocabulary.encode(pair.input[:start].rstrip(" ")))
                    shortest[split] = max(shortest[split], size + closing + 2)  # A word, and EOS.
                yield pair.input, pair.target

    splits = {split: texts(split, table) for split, table in files.tables.items()}
    task = TextTask(files.name, splits, vocabulary, metrics, reader.label_words)
    task.closing_tokens, task.shortest_inputs = closing, shortest
    task.macros = {"TRAIN_FILE": train_file, "EVAL_FILE": eval_file, "LABELS": labels}
    task.macros |= {"INPUT_TEMPLATE": input_template, "TARGET_TEMPLATE": target_template}
    return task


def _closing_tokens(input_template: str, vocabulary: seqio.Vocabulary) -> int:
    """How many tokens follow a word in the template's last column."""
    template = Template("INPUT_TEMPLATE", input_template, may_be_constant=True)
    words = dict.fromkeys(template.columns, "a")
    text = template.fill(words)
    end = max((end for _, end in template.spans(words)), default=len(text))
    return max(len(vocabulary.encode(text)) - len(vocabulary.encode(text[:end])), 0)
