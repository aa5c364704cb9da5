"""Puts examples into rows, under the names of seqio's feature converters."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from t5x_metrics._src.data.cutting import cut_input
from t5x_metrics._src.data.source import Example, Lengths

Row = list[Example]
_START_ID = 0  # T5's decoder reads this before an example's first token.


class Layout(Protocol):
    """How a kind of model takes its examples."""

    @property
    def pack(self) -> bool:
        """Whether examples share a row."""

    def fill_rows(self, examples: Iterable[Example]) -> Iterator[Row]:
        """Cuts examples to fit. A packed row takes them in order until one does not fit."""

    def to_batch(self, rows: Sequence[Row]) -> dict[str, np.ndarray]: ...


@dataclasses.dataclass(frozen=True)
class EncoderDecoder:
    """Inputs and targets have rows of their own.

    Attributes:
      lengths: the width of each.
      pack: whether examples share a row, which segment ids then divide.
      with_lengths: unpacked rows need them if id 0 may be a token. They do not always get them,
        since a model may add to its rows, or expect only seqio's features.
      cut_start: whether a long input loses its start, and not its end. See `cut_input`.
    """

    lengths: Lengths
    pack: bool = True
    with_lengths: bool = False
    cut_start: bool = False

    def cut(self, example: Example) -> Example:
        """A target that is cut gets no EOS, which would teach the model to stop short."""
        if len(example.targets) > self.lengths["targets"]:
            example = example._replace(targets=example.targets[: self.lengths["targets"]])
        return self.cut_input(example, self.lengths["inputs"])

    def cut_input(self, example: Example, limit: int) -> Example:
        """It keeps its EOS."""
        return cut_input(example, limit, self.cut_start, spared=[-1])

    def fill_rows(self, examples: Iterable[Example]) -> Iterator[Row]:
        row: Row = []
        inputs = targets = 0
        for example in map(self.cut, examples):
            inputs += len(example.inputs)
            targets += len(example.targets)
            overflows = inputs > self.lengths["inputs"] or targets > self.lengths["targets"]
            if row and (overflows or not self.pack):
                yield row
                row, inputs, targets = [], len(example.inputs), len(example.targets)
            row.append(example)
        if row:
            yield row

    def to_batch(self, rows: Sequence[Row]) -> dict[str, np.ndarray]:
        encoder = Side([[each.inputs for each in row] for row in rows], self.lengths["inputs"])
        decoder = Side([[each.targets for each in row] for row in rows], self.lengths["targets"])
        shifted = np.roll(decoder.tokens, 1, axis=1)
        batch = {
            "encoder_input_tokens": encoder.tokens,
            "decoder_target_tokens": decoder.tokens,
            "decoder_input_tokens": np.where(decoder.positions == 0, _START_ID, shifted),
            "decoder_loss_weights": (decoder.segment_ids > 0).astype(np.int32),
        }
        for name, side in {"encoder": encoder, "decoder": decoder}.items():
            if self.pack:
                batch[f"{name}_segment_ids"] = side.segment_ids
                batch[f"{name}_positions"] = side.positions
            elif self.with_lengths:
                batch[f"{name}_lengths"] = side.lengths
        return batch


@dataclasses.dataclass(frozen=True)
class DecoderOnly:
    """An input and its target are one text. The model reads all its tokens but the last.

    Attributes:
      width: of a row.
      lengths: any limits on the inputs or the targets alone.
      pack, cut_start: as for an encoder-decoder.
      bos_id: an input that starts with it keeps it when it is cut.
    """

    width: int
    lengths: Lengths = dataclasses.field(default_factory=dict)
    pack: bool = True
    cut_start: bool = True
    bos_id: int | None = None

    @property
    def target_room(self) -> int:
        """For a target whose input is one token."""
        return min(self.width, self.lengths.get("targets", self.width))

    def cut(self, example: Example) -> Example:
        """A target that is cut gets no EOS, which would teach the model to stop short."""
        targets = example.targets[: self.target_room]
        limit = min(self.lengths.get("inputs", self.width), self.width + 1 - len(targets))
        return self.cut_input(example._replace(targets=targets), limit)

    def cut_input(self, example: Example, limit: int) -> Example:
        has_bos = example.inputs[0] == self.bos_id
        return cut_input(example, limit, self.cut_start, spared=[0] if has_bos else [])

    def fill_rows(self, examples: Iterable[Example]) -> Iterator[Row]:
        row: Row = []
        used = 0
        for example in map(self.cut, examples):
            size = len(example.inputs) + len(example.targets) - 1
            if row and (used + size > self.width or not self.pack):
                yield row
                row, used = [], 0
            row.append(example)
            used += size
        if row:
            yield row

    def to_batch(self, rows: Sequence[Row]) -> dict[str, np.ndarray]:
        texts = [[np.concatenate([each.inputs, each.targets]) for each in row] for row in rows]
        read = Side([[text[:-1] for text in row] for row in texts], self.width)
        return {
            "decoder_input_tokens": read.tokens,
            "decoder_target_tokens": read.spread(text[1:] for row in texts for text in row),
            "decoder_loss_weights": read.spread(_weights(each)[1:] for row in rows for each in row),
            "decoder_segment_ids": read.segment_ids,
            "decoder_positions": read.positions,
        }


def _weights(example: Example) -> np.ndarray:
    weights = np.ones(len(example.inputs) + len(example.targets), np.int32)
    weights[: len(example.inputs)] = 0
    weights[example.trained_inputs] = 1
    return weights


class Side:
    """One sequence of each example in a batch, as `[rows, width]` arrays and each row's length."""

    def __init__(self, rows: Sequence[Sequence[np.ndarray]], width: int) -> None:
        sequences = [sequence for row in rows for sequence in row]
        sizes = np.array([len(sequence) for sequence in sequences], np.int32)
        numbers = np.array([n for row in rows for n in range(1, len(row) + 1)], np.int32)
        starts = sizes.cumsum() - sizes
        self.lengths = np.array([sum(map(len, row)) for row in rows], np.int32)
        self._is_real = np.arange(width) < self.lengths[:, None]
        self.tokens = self.spread(sequences)
        self.segment_ids = self.spread([numbers.repeat(sizes)])
        self.positions = self.spread([np.arange(sizes.sum()) - starts.repeat(sizes)])

    def spread(self, parts: Iterable[np.ndarray]) -> np.ndarray:
        """Puts a value for each token where that token is, and 0 in the padding."""
        array = np.zeros(self._is_real.shape, np.int32)
        array[self._is_real] = np.concatenate([np.zeros(0, np.int32), *parts])
        return array
