"""seqio's decoder feature converter, for a model that was trained without T5X's start token."""

import seqio
import tensorflow as tf

from t5x_metrics._src.data.encoders import with_start
from t5x_metrics._src.data.source import Lengths
from t5x_metrics._src.data.vocabulary import Vocabulary
from t5x_metrics._src.models.protocol import Abilities

TASK = "t5x_metrics_task"  # Among a task's own features, its number in a mixture.
_MOST_CHECKED = 200_000  # Examples of a task.
_Example = dict[str, tf.Tensor]


class DecoderConverter(seqio.DecoderFeatureConverter):
    """Gives the rows of `DecoderModel`. A text starts with a BOS wherever a file's would.

    seqio takes id 0 for padding and packs only tokens. So each id passes through it as a positive
    number, which also holds the example's `TASK`, if the model has `task_names`.
    """

    def __init__(self, vocabulary: Vocabulary, model: Abilities, *, pack: bool) -> None:
        super().__init__(pack=pack)
        self._before_text = list(getattr(vocabulary, "leading_ids", ()))
        self._start = list(with_start(vocabulary, []))
        self._model, self._radix = model, max(len(model.task_names), 1)

    def __call__(self, ds: tf.data.Dataset, task_feature_lengths: Lengths) -> tf.data.Dataset:
        lengths = {
            "inputs": task_feature_lengths.get("inputs", 0) + len(self._start),
            "targets": task_feature_lengths["targets"],
        }
        has_tasks = TASK in ds.element_spec
        rows = super().__call__(ds.map(self._hide_ids), lengths)
        return rows.map(lambda row: self._restore(row, has_tasks))

    def may_overflow(self, lengths: Lengths) -> bool:
        return sum(lengths.values()) + len(self._start) - 1 > self._model.context

    def require_context(self, task: str, examples: tf.data.Dataset) -> None:
        """Finds before training what would stop it. A huge task's later examples are not read."""

        def size_of(example: _Example) -> tf.Tensor:
            return sum(map(tf.size, self._sides(example).values())) - 1

        longest = int(examples.take(_MOST_CHECKED).map(size_of).reduce(0, tf.maximum))
        if longest > self._model.context:
            raise ValueError(
                f"An example of {task!r} has {longest:,} tokens, and is longer than the model's "
                f"context of {self._model.context:,}. Set `lengths` (TASK_FEATURE_LENGTHS) whose "
                "sum is no more."
            )

    def _hide_ids(self, example: _Example) -> _Example:
        sides = self._sides(example)
        self._require_fit(tf.concat(list(sides.values()), 0))
        return {name: ids * self._radix + example.get(TASK, 0) + 1 for name, ids in sides.items()}

    def _sides(self, example: _Example) -> _Example:
        inputs = tf.cast(example.get("inputs", tf.zeros(0, tf.int32)), tf.int32)
        if self._before_text:
            size = len(self._before_text)
            has_it = tf.reduce_all(tf.pad(inputs, [(0, size)])[:size] == self._before_text)
            inputs = tf.concat([self._before_text, inputs[size * tf.cast(has_it, tf.int32) :]], 0)
        inputs = tf.cond(tf.size(inputs) > 0, lambda: inputs, lambda: tf.constant(self._start))
        return {"inputs": inputs, "targets": tf.cast(example["targets"], tf.int32)}

    def _require_fit(self, text: tf.Tensor) -> None:
        context, rows = self._model.context, self._model.vocab_size
        tf.debugging.assert_less_equal(
            tf.size(text) - 1,  # The last token is never read.
            context,
            f"An example is longer than the model's context of {context} tokens. Set "
            "TASK_FEATURE_LENGTHS whose sum is no more.",
        )
        if rows is not None:
            message = f"An example has an added token, and the model has room for only {rows}."
            tf.debugging.assert_less(tf.reduce_max(text), rows, message)

    def _restore(self, row: _Example, has_tasks: bool) -> _Example:
        """In an example's first place, seqio has its start token read. That becomes padding."""
        read, targets = row["decoder_input_tokens"], row["decoder_target_tokens"]
        restored = {
            "decoder_input_tokens": tf.maximum(read - 1, 0) // self._radix,
            "decoder_target_tokens": tf.maximum(targets - 1, 0) // self._radix,
            "decoder_loss_weights": row["decoder_loss_weights"],
        }
        if self.pack:
            positions = row["decoder_positions"]
            restored["decoder_segment_ids"] = row["decoder_segment_ids"] * tf.sign(positions)
            restored["decoder_positions"] = tf.maximum(positions - 1, 0)
        if has_tasks:
            restored["decoder_task_ids"] = tf.where(targets > 0, (targets - 1) % self._radix, -1)
        restored = {name: values[1:] for name, values in restored.items()}
        if not self.pack:
            is_prompt = (targets > 0) & (row["decoder_loss_weights"] == 0)
            restored["decoder_prompt_lengths"] = tf.math.count_nonzero(is_prompt, dtype=tf.int32)
        return restored
