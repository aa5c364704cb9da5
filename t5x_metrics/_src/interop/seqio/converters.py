"""How a task's examples become a model's rows: by its own converter, by seqio's, or by ours."""

from collections.abc import Callable, Mapping

import seqio
import tensorflow as tf

from t5x_metrics._src.data import source
from t5x_metrics._src.data.decoder_only import DecoderOnly
from t5x_metrics._src.data.encoder_decoder import EncoderDecoder
from t5x_metrics._src.data.encoders import with_start
from t5x_metrics._src.data.source import Lengths
from t5x_metrics._src.data.vocabulary import Vocabulary
from t5x_metrics._src.interop.seqio.vocabulary import from_seqio
from t5x_metrics._src.models.protocol import Abilities

TASK = "t5x_metrics_task"  # Among a task's own features, its number in a mixture.
_MOST_CHECKED = 200_000  # Examples of a task.
_Example = dict[str, tf.Tensor]
CHUNK = 256  # Examples at a time. The last row of a chunk takes none from the next.
_Tensors = Mapping[str, tf.Tensor]


def converter_for(
    task: seqio.Task | seqio.Mixture, model: Abilities, *, pack: bool
) -> seqio.FeatureConverter:
    chosen = _converter_class(model)
    if chosen is not DecoderConverter:
        return chosen(pack=pack)
    features = task.output_features
    vocabulary = (
        model.output_vocabulary or features.get("targets", features.get("inputs")).vocabulary
    )
    return DecoderConverter(from_seqio(vocabulary), model, pack=pack)


def _converter_class(model: Abilities) -> Callable[..., seqio.FeatureConverter]:
    by_kind = {EncoderDecoder: seqio.EncDecFeatureConverter, DecoderOnly: DecoderConverter}
    return model.feature_converter or by_kind[type(model.kind)]


def is_plain_encoder_decoder(model: Abilities) -> bool:
    return _converter_class(model) is seqio.EncDecFeatureConverter


def hides_ids(model: Abilities) -> bool:
    """Whether id 0 may be a token, and the converter checks that the model has a row for each."""
    return _converter_class(model) is DecoderConverter


def takes_any_layout(model: Abilities) -> bool:
    """Whether evaluation may trim and pack its rows. Learnt positions, for one, rule that out."""
    return is_plain_encoder_decoder(model) and model.takes_any_layout


def length_features(task: seqio.Task | seqio.Mixture, model: Abilities) -> set[str]:
    """The features that need a length. A decoder-only model's tasks may have no inputs."""
    converter = converter_for(task, model, pack=False)
    optional = {"inputs"} if isinstance(converter, seqio.DecoderFeatureConverter) else set()
    return {*converter.TASK_FEATURES, *optional} & set(task.output_features)


def check_lengths(
    lengths: object, task: seqio.Task | seqio.Mixture, model: Abilities, *, complete: bool
) -> None:
    source.check_lengths(lengths, length_features(task, model), complete=complete)


def decodes_into_its_row(converter: seqio.FeatureConverter, model: Abilities) -> bool:
    """As T5X's decoders do. Their rows must have room for the longest prediction."""
    return "encoder_input_tokens" not in converter.MODEL_FEATURES and not model.kind.takes_length


class DecoderConverter(seqio.DecoderFeatureConverter):
    """Gives the rows of `DecoderModel`, which has no start token but the BOS that a file's has.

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
        return sum(lengths.values()) + len(self._start) - 1 > self._model.kind.context

    def require_context(self, task: str, examples: tf.data.Dataset) -> None:
        """Finds before training what would stop it. A huge task's later examples are not read."""

        def size_of(example: _Example) -> tf.Tensor:
            return sum(map(tf.size, self._sides(example).values())) - 1

        longest = int(examples.take(_MOST_CHECKED).map(size_of).reduce(0, tf.maximum))
        if longest > self._model.kind.context:
            raise ValueError(
                f"An example of {task!r} has {longest:,} tokens, and is longer than the model's "
                f"context of {self._model.kind.context:,}. Set `lengths` (TASK_FEATURE_LENGTHS) "
                "whose sum is no more."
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
        context, rows = self._model.kind.context, self._model.vocab_size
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


def to_rows(examples: _Tensors, pack: bool) -> dict[str, tf.Tensor]:
    """Makes the rows of seqio's `EncDecFeatureConverter` from many examples at once.

    That one runs several functions for each example, and tf.data's cost for a call is then more
    than a small model's for the example. This takes padded `[examples, length]` `inputs` and
    `targets`, and perhaps each one's `task`.
    """
    inputs, targets = examples["inputs"], examples["targets"]
    sides = {
        "encoder": {"input_tokens": inputs},
        "decoder": {
            "target_tokens": targets,
            "input_tokens": tf.pad(targets, [(0, 0), (1, 0)])[:, :-1],
            "loss_weights": tf.cast(targets != 0, tf.int32),
        },
    }
    if "task" in examples:  # From 1 for now, since padding is 0.
        sides["decoder"]["task_ids"] = (examples["task"][:, None] + 1) * tf.sign(targets)
    if pack:
        sides = _pack(sides, {"encoder": inputs, "decoder": targets})
    rows = {f"{side}_{name}": x for side, features in sides.items() for name, x in features.items()}
    if "task" in examples:
        rows["decoder_task_ids"] -= 1
    return rows


def _pack(sides: Mapping[str, _Tensors], tokens: _Tensors) -> dict[str, dict[str, tf.Tensor]]:
    count = len(tokens["encoder"])
    widths = {side: x.shape[1] for side, x in tokens.items()}
    lengths = {
        side: tf.reduce_max(tf.cast(x != 0, tf.int32) * tf.range(1, widths[side] + 1), axis=1)
        for side, x in tokens.items()
    }
    offsets = {side: tf.pad(tf.cumsum(x), [(1, 0)]) for side, x in lengths.items()}
    # If a row starts with example i, the next starts with the first that overflows either side.
    overflows = [tf.searchsorted(x, x + widths[side], "right") - 1 for side, x in offsets.items()]
    starts = _follow(tf.minimum(*overflows), count)
    examples = tf.range(count)
    segments = examples - tf.gather(starts, tf.searchsorted(starts, examples, "right") - 1) + 1

    packed = {}
    for side, width in widths.items():
        real = tf.cast(tokens[side] != 0, tf.int32)
        where = {"segment_ids": segments[:, None] * real, "positions": tf.range(width) * real}
        features = {**sides[side], **where}
        flat = tf.boolean_mask(
            tf.stack(list(features.values()), axis=-1), tf.sequence_mask(lengths[side], width)
        )
        rows = tf.RaggedTensor.from_row_splits(
            flat, tf.gather(offsets[side], starts), validate=False
        )
        stacked = rows.to_tensor(shape=[None, width, len(features)])
        packed[side] = dict(zip(features, tf.unstack(stacked, axis=-1), strict=True))
    return packed


def _follow(successors: tf.Tensor, last: int) -> tf.Tensor:
    """Returns 0, its successor, and so on up to `last`, doubling the stride in each round."""
    path = tf.zeros(1, tf.int32)
    for _ in range(last.bit_length()):
        path = tf.concat([path, tf.gather(successors, path)], axis=0)
        successors = tf.gather(successors, successors)
    return tf.unique(path).y
