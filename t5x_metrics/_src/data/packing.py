"""Puts examples into an encoder-decoder's rows, under the names of seqio's feature converter."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from t5x_metrics._src.data.source import Example, Lengths

Row = list[Example]
_START_ID = 0  # T5's decoder reads this before an example's first token.


def fill_rows(examples: Iterable[Example], lengths: Lengths, *, pack: bool) -> Iterator[Row]:
    """Cuts examples to `lengths`. A packed row takes them in order until one does not fit."""
    row: Row = []
    inputs = targets = 0
    for whole in examples:
        example = whole.cut(lengths)
        inputs += len(example.inputs)
        targets += len(example.targets)
        if row and (not pack or inputs > lengths["inputs"] or targets > lengths["targets"]):
            yield row
            row, inputs, targets = [], len(example.inputs), len(example.targets)
        row.append(example)
    if row:
        yield row


def to_batch(
    rows: Sequence[Row], lengths: Lengths, *, pack: bool, with_lengths: bool = False
) -> dict[str, np.ndarray]:
    """Packed rows have segment ids. Others need `with_lengths` if id 0 may be a token.

    They do not always get them, since a model may add to its rows, or expect only seqio's features.
    """
    encoder = _Side([[example.inputs for example in row] for row in rows], lengths["inputs"])
    decoder = _Side([[example.targets for example in row] for row in rows], lengths["targets"])
    shifted = np.roll(decoder.tokens, 1, axis=1)
    batch = {
        "encoder_input_tokens": encoder.tokens,
        "decoder_target_tokens": decoder.tokens,
        "decoder_input_tokens": np.where(decoder.positions == 0, _START_ID, shifted),
        "decoder_loss_weights": (decoder.segment_ids > 0).astype(np.int32),
    }
    for name, side in {"encoder": encoder, "decoder": decoder}.items():
        if pack:
            batch[f"{name}_segment_ids"] = side.segment_ids
            batch[f"{name}_positions"] = side.positions
        elif with_lengths:
            batch[f"{name}_lengths"] = side.lengths
    return batch


class _Side:
    """The inputs or the targets of a batch, as `[rows, width]` arrays and each row's length."""

    def __init__(self, rows: Sequence[Sequence[np.ndarray]], width: int) -> None:
        sequences = [sequence for row in rows for sequence in row]
        sizes = np.array([len(sequence) for sequence in sequences], np.int32)
        numbers = np.array([n for row in rows for n in range(1, len(row) + 1)], np.int32)
        starts = sizes.cumsum() - sizes
        self.lengths = np.array([sum(map(len, row)) for row in rows], np.int32)
        is_real = np.arange(width) < self.lengths[:, None]

        def spread(values: np.ndarray) -> np.ndarray:
            array = np.zeros(is_real.shape, np.int32)
            array[is_real] = values
            return array

        self.tokens = spread(np.concatenate([np.zeros(0, np.int32), *sequences]))
        self.segment_ids = spread(numbers.repeat(sizes))
        self.positions = spread(np.arange(sizes.sum()) - starts.repeat(sizes))
