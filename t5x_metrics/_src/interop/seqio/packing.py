"""Makes an encoder-decoder's rows from many examples at once.

The rows are those of seqio's `EncDecFeatureConverter`. That one runs several functions for each
example, and tf.data's cost for a call is then more than a small model's for the example.
"""

from collections.abc import Mapping

import tensorflow as tf

CHUNK = 256  # Examples at a time. The last row of a chunk takes none from the next.
_Tensors = Mapping[str, tf.Tensor]


def to_rows(examples: _Tensors, pack: bool) -> dict[str, tf.Tensor]:
    """Takes padded `[examples, length]` `inputs` and `targets`, and perhaps each one's `task`."""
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
