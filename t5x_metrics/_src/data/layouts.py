"""Chooses the rows that hold a file's examples, and refuses a cut that no one has asked for."""

import dataclasses
import logging
from collections.abc import Callable

import numpy as np

from t5x_metrics._src.data import source
from t5x_metrics._src.data.packing import DecoderOnly, EncoderDecoder
from t5x_metrics._src.data.plain_text import Pieces, SpanCorruption
from t5x_metrics._src.data.source import Lengths, Source
from t5x_metrics._src.data.vocabulary import Vocabulary

_logger = logging.getLogger(__name__)
_PIECE_BY_DEFAULT = 2048  # Tokens of a document that is trained on.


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
