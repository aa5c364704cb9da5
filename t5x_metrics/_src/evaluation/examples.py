"""The examples of one file that are evaluated, and how the model reads them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Protocol

import numpy as np

from t5x_metrics._src.base.trees import Batch
from t5x_metrics._src.data.batches import CountedBatches, batches_in_order
from t5x_metrics._src.data.encoders import Encoder, Joined
from t5x_metrics._src.data.files.splits import VALIDATION
from t5x_metrics._src.data.files.tables import Place
from t5x_metrics._src.data.layouts import EncoderDecoder, Fitting, Layout, Side, lengths_of
from t5x_metrics._src.data.source import (
    FEATURES,
    Example,
    Source,
    check_lengths,
    count_lengths,
    report_truncation,
)
from t5x_metrics._src.data.tokenized import Tokenized
from t5x_metrics._src.evaluation.limits import require_memory
from t5x_metrics._src.evaluation.rows import Row
from t5x_metrics._src.evaluation.settings import Settings, Widths, packed_lengths
from t5x_metrics._src.models.protocol import Abilities
from t5x_metrics._src.scoring.estimates import Coverage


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
        own_lengths = lengths_of(tokenized)[: settings.max_examples]
        self.lengths = own_lengths.copy()
        if tokenized.has_choices:
            self.lengths[:, 1] = [max(map(len, tokenized.choices(n))) for n in range(len(self))]
        self.sizes = dict(zip(FEATURES, self.lengths.T, strict=True))
        longest = self.lengths.max(axis=0).tolist()
        self.limits = settings.limits(dict(zip(FEATURES, longest, strict=True)))

        self._fitting = fitting = Fitting(
            tokenized, own_lengths, settings.lengths, settings.cut_start, self.name_of
        )
        counts = count_lengths([own_lengths])
        if model.is_decoder_only:  # Only its loss cuts a target.
            self._joined = fitting.joined(model.context, encoder.vocabulary, pack=True)
            counts = {"inputs": counts["inputs"]}
        else:
            self._apart = fitting.apart(self.limits, pack=False)
        report_truncation(counts, settings.lengths, VALIDATION, name)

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

    def require_stop_after_separator(self) -> None:
        """A decoder writes the separator first, so a stop text in it would end every prediction."""
        separator = self.encoder.separator if isinstance(self.encoder, Joined) else ""
        for text in self.model.stop or self.settings.stop:
            if text in separator:
                raise ValueError(
                    f"Predictions stop at {text!r} (STOP), so none would get past the separator "
                    f"{separator!r} (TARGET_SEPARATOR). Set another of either."
                )

    def require_room(self, rooms: np.ndarray | int, beside: str | None = None) -> None:
        """Refuses a decoder's input that is longer than its room, unless it may be cut."""
        self._fitting.require_room(self._joined, rooms, self.model.context, beside)

    def loss_batches(self) -> CountedBatches:
        """Examples are packed, and weighed as in training. The first call checks that they fit."""
        return CountedBatches(lambda: self._read_for_loss(), Coverage(len(self), self.available))

    @functools.cached_property
    def _read_for_loss(self) -> Callable[[], Iterator[Batch]]:
        model, settings, fitting = self.model, self.settings, self._fitting
        source: Source
        layout: Layout
        sizes = dict(zip(FEATURES, fitting.limited.T, strict=True))
        if model.is_decoder_only:
            source, joined = fitting.in_rows(
                model.context, self.encoder.vocabulary, pack=True, piece=model.context
            )
            counts = {"targets": count_lengths(source.lengths())["targets"]}
            report_truncation(counts, settings.lengths, VALIDATION, self.name)
            size, rows = len(source), settings.loss_batch_size({"targets": joined.width})
            layout, sizes = joined, {"inputs": np.minimum(sum(sizes.values()), joined.width)}
        else:
            source, size, rows = self.tokenized, len(self), settings.loss_batch_size(self.limits)
            widths, pack = self.limits, model.takes_any_layout
            if pack:
                cut = {name: np.minimum(n, widths[name]) for name, n in self.sizes.items()}
                widths = packed_lengths(cut, self.limits)
            layout = dataclasses.replace(self._apart, lengths=widths, pack=pack)
        require_memory(sizes, model, settings, self.name_of)
        shard = settings.placement.data_shard
        return functools.partial(batches_in_order, source, size, layout, rows, shard=shard)


class Features(Protocol):
    @property
    def digest(self) -> str:
        """Differs if any batch would."""

    @property
    def lengths(self) -> np.ndarray:
        """`[examples, 2]`: the tokens in each input and target."""

    @property
    def limits(self) -> Widths:
        """The full widths of inputs and targets."""

    def batch(self, numbers: np.ndarray, widths: Widths) -> dict[str, np.ndarray]:
        """One example in each row. Widths below `limits` leave out only padding."""


class PairFeatures:
    """An encoder-decoder's. With a `decode_length`, the targets are blank, and that wide."""

    def __init__(self, task: TextExamples, decode_length: int | None = None) -> None:
        self._task, self._hide_targets = task, decode_length is not None
        inputs, targets = (task.limits[feature] for feature in FEATURES)
        self.lengths = np.minimum(task.lengths, np.array([inputs, targets], task.lengths.dtype))
        self.limits = inputs, decode_length or targets
        settings = self.limits, self._hide_targets, task.settings.cut_start
        self.digest = f"{task.tokenized.digest} {len(task)} {settings}"

    def batch(self, numbers: np.ndarray, widths: Widths) -> dict[str, np.ndarray]:
        lengths = dict(zip(FEATURES, widths, strict=True))
        layout = EncoderDecoder(lengths, pack=False, with_lengths=self._task.tokenized.uses_id_0)
        examples = [self._task[number] for number in numbers.tolist()]
        if self._hide_targets:
            examples = [example._replace(targets=example.targets[:0]) for example in examples]
        return layout.to_batch([[example] for example in examples])


class PromptFeatures:
    """A decoder's inputs alone. Under CUT_INPUTS they leave a prediction up to half the context."""

    def __init__(self, task: TextExamples, decode_length: int) -> None:
        context = task.model.context
        self._task = task
        self._room = max(context - task.settings.room_after_prompt, context // 2, 1)
        if task.settings.cut_start is None:  # Every prompt that the context holds stays whole.
            self._room = int(np.clip(task.sizes["inputs"].max(), self._room, context))
        task.require_room(self._room)
        limit = min(task.limits["inputs"], self._room)
        self.lengths = np.minimum(task.lengths, limit)
        self.limits = int(self.lengths[:, 0].max()), decode_length
        self.digest = f"{task.tokenized.digest} {len(task)} {limit} {task.settings.cut_start}"

    def batch(self, numbers: np.ndarray, widths: Widths) -> dict[str, np.ndarray]:
        task = self._task
        rows = [[task.cut(task.tokenized[n], self._room).inputs] for n in numbers.tolist()]
        prompts = Side(rows, widths[0])
        return {"decoder_input_tokens": prompts.tokens, "decoder_prompt_lengths": prompts.lengths}
