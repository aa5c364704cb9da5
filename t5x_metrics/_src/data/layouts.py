"""Chooses the rows that suit some training examples, and says what they cut."""

import logging

import numpy as np

from t5x_metrics._src.data import source
from t5x_metrics._src.data.packing import DecoderOnly, EncoderDecoder
from t5x_metrics._src.data.plain_text import Pieces, SpanCorruption
from t5x_metrics._src.data.source import Lengths, Source
from t5x_metrics._src.data.vocabulary import Vocabulary

_logger = logging.getLogger(__name__)
_WIDEST_BY_DEFAULT = 2048
_CORRUPTED_BY_DEFAULT = 512  # T5's.


def for_encoder_decoder(
    examples: Source, limits: Lengths, pack: bool, cut_start: bool
) -> EncoderDecoder:
    counts = source.count_lengths(examples.lengths())
    limits = limits or source.training_lengths(counts)
    source.report_truncation(counts, limits, "train", "")
    return EncoderDecoder(limits, pack, examples.uses_id_0, cut_start)


def for_span_corruption(
    documents: Source, limits: Lengths, vocabulary: Vocabulary, vocab_size: int | None, seed: int
) -> tuple[Source, EncoderDecoder]:
    """Each example fills a row."""
    inputs = limits.get("inputs", _CORRUPTED_BY_DEFAULT)
    examples = SpanCorruption(documents, _lengths(documents), inputs, vocabulary, vocab_size, seed)
    targets = int(_lengths(examples)[:, 1].max())
    if limits.get("targets", targets) < targets:
        raise ValueError(
            f"Span corruption with inputs of {inputs} tokens makes targets of {targets}. Raise "
            "those in TASK_FEATURE_LENGTHS, or leave them out."
        )
    lengths = {"inputs": inputs, "targets": limits.get("targets", targets)}
    return examples, EncoderDecoder(lengths, pack=False, with_lengths=examples.uses_id_0)


def for_decoder(
    examples: Source,
    limits: Lengths,
    context: int,
    vocabulary: Vocabulary,
    pack: bool,
    cut_start: bool,
) -> tuple[Source, DecoderOnly]:
    lengths = _lengths(examples)
    layout = decoder_layout(lengths, limits, context, vocabulary, pack, cut_start)
    pieces = Pieces(examples, lengths, layout.target_room)
    _logger.info("Training on rows of %d tokens.", layout.width)
    _report_cuts(_lengths(pieces), layout)
    return pieces, layout


def decoder_layout(
    lengths: np.ndarray,
    limits: Lengths,
    context: int,
    vocabulary: Vocabulary,
    pack: bool,
    cut_start: bool,
) -> DecoderOnly:
    """A row is as wide as the `limits` together, or else as the longest of `[examples, 2]`."""
    inputs, targets = lengths.T
    if inputs.max() == 1 and "targets" in limits:  # A document's input takes no room.
        width = limits["targets"]
    elif len(limits) == len(source.FEATURES):
        width = sum(limits.values())
    else:
        inputs = np.minimum(inputs, limits.get("inputs", inputs))
        longest = int((inputs + np.minimum(targets, limits.get("targets", targets)) - 1).max())
        width = min(longest + -longest % 8, max([_WIDEST_BY_DEFAULT, *limits.values()]))
    bos_id = getattr(vocabulary, "bos_id", None)
    return DecoderOnly(min(width, context), limits, pack, cut_start, bos_id)


def _report_cuts(lengths: np.ndarray, layout: DecoderOnly) -> None:
    is_cut = lengths.sum(axis=1) - 1 > layout.width
    for feature, sizes in zip(source.FEATURES, lengths.T, strict=True):
        is_cut |= sizes > layout.lengths.get(feature, sizes)
    if is_cut.any():
        _logger.warning(
            "%d of %d examples in the train data are cut; the longest input has %d tokens, and the "
            "longest target %d. Raise TASK_FEATURE_LENGTHS to keep them whole, as far as the "
            "model's context allows.",
            is_cut.sum(),
            len(lengths),
            *lengths.max(axis=0),
        )


def _lengths(examples: Source) -> np.ndarray:
    return np.concatenate(list(examples.lengths()))
