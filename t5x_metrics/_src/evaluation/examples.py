"""The examples of one file that are evaluated, and how they are cut to fit the model."""

import functools
import itertools
import logging
from collections.abc import Callable, Iterator

import numpy as np

from t5x_metrics._src.data.batches import CountedBatches, batches_in_order
from t5x_metrics._src.data.encoders import Encoder, Joined
from t5x_metrics._src.data.files.splits import VALIDATION
from t5x_metrics._src.data.files.tables import Place
from t5x_metrics._src.data.layouts import decoder_layout
from t5x_metrics._src.data.packing import EncoderDecoder, Layout
from t5x_metrics._src.data.plain_text import Pieces
from t5x_metrics._src.data.source import (
    FEATURES,
    Example,
    Source,
    check_lengths,
    count_lengths,
    report_truncation,
)
from t5x_metrics._src.data.tokenized import Tokenized
from t5x_metrics._src.evaluation.rows import Row
from t5x_metrics._src.evaluation.settings import Settings, packed_lengths
from t5x_metrics._src.models.abilities import Abilities
from t5x_metrics._src.scoring.estimates import Coverage

_logger = logging.getLogger(__name__)


class TextExamples:
    """The first examples of a file, as one model reads them.

    Attributes:
      available: how many the file has, of which `max_examples` may leave fewer.
      lengths: `[examples, 2]`, before any cutting. A target counts as its longest choice.
      sizes: the same by feature.
      limits: the most tokens of each feature that an example keeps.
    """

    def __init__(
        self,
        name: str,
        tokenized: Tokenized,
        encoder: Encoder,
        model: Abilities,
        settings: Settings,
        name_of: Callable[[Place], str] = str,
    ) -> None:
        check_lengths(settings.lengths, FEATURES, complete=False)
        self.name, self.tokenized, self.encoder = name, tokenized, encoder
        self.model, self.settings, self._name_of = model, settings, name_of
        self.available = len(tokenized)
        self._own_lengths = np.concatenate(list(tokenized.lengths()))[: settings.max_examples]
        self.lengths = self._own_lengths.copy()
        if tokenized.has_choices:
            self.lengths[:, 1] = [max(map(len, tokenized.choices(n))) for n in range(len(self))]
        self.sizes = dict(zip(FEATURES, self.lengths.T, strict=True))
        longest = self.lengths.max(axis=0).tolist()
        self.limits = settings.limits(dict(zip(FEATURES, longest, strict=True)))

        self._cut_start = (
            model.is_decoder_only if settings.cut_start is None else settings.cut_start
        )
        self._apart = EncoderDecoder(self.limits, cut_start=self._cut_start)
        self._joined = decoder_layout(
            self._own_lengths,
            settings.lengths,
            model.context,
            encoder.vocabulary,
            pack=True,
            cut_start=self._cut_start,
        )
        if settings.lengths and not model.is_decoder_only:
            report_truncation(count_lengths([self.lengths]), settings.lengths, VALIDATION, name)

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, number: int) -> Example:
        return self.cut(self.tokenized[number])

    def cut(self, example: Example, room: int | None = None) -> Example:
        """A decoder's target stays whole, and its input also keeps to any `room`."""
        if not self.model.is_decoder_only:
            return self._apart.cut(example)
        size = len(example.inputs)
        limit = min(self.settings.lengths.get("inputs", size), room or size)
        return self._joined.cut_input(example, limit)

    def name_of(self, number: int) -> str:
        return self._name_of(self.tokenized.place(number))

    def text_fields(self) -> Iterator[Row]:
        return itertools.islice(self.tokenized.text_fields(), len(self))

    @property
    def stop(self) -> tuple[str, ...]:
        return self.model.stop or self.settings.stop

    def require_stop_after_separator(self) -> None:
        """A decoder writes the separator first, so a stop text in it would end every prediction."""
        separator = self.encoder.separator if isinstance(self.encoder, Joined) else ""
        for text in self.stop:
            if text in separator:
                raise ValueError(
                    f"Predictions stop at {text!r} (STOP), so none would get past the separator "
                    f"{separator!r} (TARGET_SEPARATOR). Set another of either."
                )

    def warn_of_cut_inputs(self, count: int, room_for: str) -> None:
        if count:
            _logger.warning(
                "%d of %d inputs of %r lose their %s, to fit TASK_FEATURE_LENGTHS or to leave room "
                "for %s in the model's context of %d tokens.",
                count,
                len(self),
                self.name,
                "start" if self._cut_start else "end",
                room_for,
                self.model.context,
            )

    def loss_batches(self) -> CountedBatches:
        """Examples are packed, and weighed as in training."""
        source: Source = self.tokenized
        layout: Layout = self._joined
        if self.model.is_decoder_only:
            source = Pieces(source, self._own_lengths, self._joined.target_room)
            size = len(source)
            rows = self.settings.loss_batch_size({"targets": self._joined.width})
        else:
            size, rows = len(self), self.settings.loss_batch_size(self.limits)
            lengths, pack = self.limits, self.model.takes_any_layout
            if pack:
                cut = {
                    feature: np.minimum(n, lengths[feature]) for feature, n in self.sizes.items()
                }
                lengths = packed_lengths(cut, self.limits)
            layout = EncoderDecoder(lengths, pack, source.uses_id_0, self._cut_start)
        shard = self.settings.placement.data_shard
        read = functools.partial(batches_in_order, source, size, layout, rows, shard=shard)
        return CountedBatches(read, Coverage(len(self), self.available))
