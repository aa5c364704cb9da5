"""Lays examples out in rows, under the names of seqio's feature converters."""

import dataclasses
import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from t5x_metrics._src.data import source
from t5x_metrics._src.data.cutting import cut_input
from t5x_metrics._src.data.decoder_only import Pieces
from t5x_metrics._src.data.encoder_decoder import SpanCorruption
from t5x_metrics._src.data.source import Example, Lengths, Source
from t5x_metrics._src.data.vocabulary import Vocabulary

_logger = logging.getLogger(__name__)
Row = list[Example]
_START_ID = 0  # T5's decoder reads this before an example's first token.
_PIECE_BY_DEFAULT = 2048  # Tokens of a document that is trained on.


class Layout(Protocol):
    """How a kind of model takes its examples."""

    @property
    def pack(self) -> bool:
        """Whether examples share a row."""

    @property
    def lengths(self) -> Lengths: ...

    def cut_input(self, example: Example, limit: int) -> Example: ...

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


@dataclasses.dataclass(frozen=True)
class Fitting:
    """Some examples, and what the user allows to be cut of them.

    Attributes:
      examples: the first `len(lengths)` of them count.
      lengths: `[examples, 2]`, before any cutting.
      limits: TASK_FEATURE_LENGTHS.
      cut_start: CUT_INPUTS. Unless it is `None`, a decoder's input is also cut to fit its context.
      name_of: says where an example is.
    """

    examples: Source
    lengths: np.ndarray
    limits: Lengths
    cut_start: bool | None
    name_of: Callable[[int], str]

    @property
    def limited(self) -> np.ndarray:
        """`lengths`, within the `limits`."""
        longest = self.lengths.max()
        return np.minimum(self.lengths, [self.limits.get(f, longest) for f in source.FEATURES])

    def apart(self, widths: Lengths, pack: bool) -> EncoderDecoder:
        """An encoder-decoder's rows, whose `widths` hold all that the limits leave."""
        layout = EncoderDecoder(widths, pack, self.examples.uses_id_0, bool(self.cut_start))
        self._require_room_for_templates(layout, self.limited[:, 0])
        return layout

    def joined(self, width: int, vocabulary: Vocabulary, pack: bool) -> DecoderOnly:
        bos_id = getattr(vocabulary, "bos_id", None)
        return DecoderOnly(width, self.limits, pack, self.cut_start is not False, bos_id)

    def in_rows(
        self, context: int, vocabulary: Vocabulary, pack: bool, piece: int
    ) -> tuple[Pieces, DecoderOnly]:
        """A decoder's rows, each of which holds whole examples, or a document's `piece`."""
        inputs, targets = self.limited.T
        is_document = self.lengths[:, 0] == 1
        if is_document.all() and "targets" in self.limits:  # A document's input takes no room.
            width = self.limits["targets"]
        elif len(self.limits) == len(source.FEATURES):
            width = sum(self.limits.values())
        else:
            sizes = inputs + targets - 1
            piece = max([piece, *self.limits.values()])
            longest = int(np.where(is_document, np.minimum(sizes, piece), sizes).max())
            width = longest + -longest % 8
        layout = self.joined(min(width, context), vocabulary, pack)

        targets = np.where(is_document, 1, targets)
        if targets.max() > context:
            raise ValueError(
                f"{self.name_of(int(targets.argmax()))}: its target has {targets.max():,} tokens, "
                f"and the model's context holds {context:,}. Shorten it, or have it cut by the "
                "'targets' of TASK_FEATURE_LENGTHS."
            )
        self.require_room(layout, context + 1 - targets, context, "its target")
        return Pieces(self.examples, self.lengths, layout.target_room), layout

    def require_room(
        self, layout: DecoderOnly, rooms: np.ndarray | int, context: int, beside: str | None
    ) -> None:
        """Takes what the context leaves for each input, `beside` what follows it."""
        inputs = self.limited[:, 0]
        too_long = np.flatnonzero(inputs > rooms)
        if len(too_long) and self.cut_start is None:
            first = int(too_long[0])
            raise ValueError(
                f"{self.name_of(first)}: its input of {inputs[first]:,} tokens"
                f"{f', with {beside},' if beside else ''} does not fit in the model's context of "
                f"{context:,}; that is so for {len(too_long)} of {len(inputs)} examples. Shorten "
                "them, or set `cut_inputs` (CUT_INPUTS) to 'start' or 'end' to have them cut, or "
                "set lower TASK_FEATURE_LENGTHS."
            )
        self._require_room_for_templates(layout, np.minimum(inputs, rooms))
        if len(too_long):
            _logger.info(
                "%d of %d inputs are cut, by CUT_INPUTS, to leave room in the model's context of "
                "%d tokens. The first is at %s.",
                len(too_long),
                len(inputs),
                context,
                self.name_of(int(too_long[0])),
            )

    def _require_room_for_templates(
        self, layout: EncoderDecoder | DecoderOnly, kept: np.ndarray
    ) -> None:
        for number in np.flatnonzero(self.lengths[:, 0] > kept).tolist():
            example, limit = self.examples[number], int(kept[number])
            if 2 * len(example.template_inputs) + 2 < limit:  # It surely fits.
                continue
            if (least := len(layout.cut_input(example, limit).inputs)) > limit:
                way_out = "Shorten the template or the target, or lower MAX_DECODE_LENGTH."
                if limit == self.limits.get("inputs"):
                    way_out = "Raise the 'inputs' of TASK_FEATURE_LENGTHS."
                raise ValueError(
                    f"{self.name_of(number)}: its input may have {limit} tokens, and needs {least} "
                    f"to keep its template whole and some of its text. {way_out}"
                )


def lengths_of(examples: Source) -> np.ndarray:
    return np.concatenate(list(examples.lengths()))


def for_encoder_decoder(fitting: Fitting, pack: bool) -> EncoderDecoder:
    counts = source.count_lengths([fitting.lengths])
    source.report_truncation(counts, fitting.limits, "train", "")
    return fitting.apart(source.training_lengths(counts, fitting.limits), pack)


def for_span_corruption(
    documents: Source, limits: Lengths, vocabulary: Vocabulary, vocab_size: int | None, seed: int
) -> tuple[Source, EncoderDecoder]:
    """Each example fills a row."""
    inputs = limits.get("inputs", source.USUAL_WIDTH)
    examples = SpanCorruption(
        documents, lengths_of(documents), inputs, vocabulary, vocab_size, seed
    )
    targets = int(lengths_of(examples)[:, 1].max())
    if limits.get("targets", targets) < targets:
        raise ValueError(
            f"Span corruption with inputs of {inputs} tokens makes targets of {targets}. Raise "
            "those in TASK_FEATURE_LENGTHS, or leave them out."
        )
    lengths = {"inputs": inputs, "targets": limits.get("targets", targets)}
    return examples, EncoderDecoder(lengths, pack=False, with_lengths=examples.uses_id_0)


def for_decoder(
    fitting: Fitting, context: int, vocabulary: Vocabulary, pack: bool
) -> tuple[Source, DecoderOnly]:
    pieces, layout = fitting.in_rows(context, vocabulary, pack, _PIECE_BY_DEFAULT)
    _logger.info("Training on rows of %d tokens.", layout.width)
    source.report_truncation(source.count_lengths(pieces.lengths()), fitting.limits, "train", "")
    return pieces, layout
