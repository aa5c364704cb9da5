"""The data of an encoder-decoder, such as T5: inputs and targets have rows of their own."""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from t5x_metrics._src.base.trees import Batch
from t5x_metrics._src.data.cutting import cut_input
from t5x_metrics._src.data.encoders import Apart, Encoder
from t5x_metrics._src.data.files.tables import Place
from t5x_metrics._src.data.kind import (
    Features,
    Fitted,
    Likelihoods,
    LossRows,
    Request,
    Row,
    Side,
    Sizes,
    Widths,
    require_room_for_templates,
)
from t5x_metrics._src.data.source import (
    FEATURES,
    USUAL_WIDTH,
    Example,
    Lengths,
    Source,
    count_lengths,
    lengths_of,
    packed_lengths,
    report_truncation,
    room_for,
    training_lengths,
)
from t5x_metrics._src.data.tokenized import Tokenized
from t5x_metrics._src.data.vocabulary import Vocabulary

_START_ID = 0  # T5's decoder reads this before an example's first token.
_NOISE, _MEAN_SPAN = 0.15, 3  # Of T5's span corruption.


class EncoderDecoder:
    """A `Kind`."""

    context, sides, takes_length = sys.maxsize, (("inputs",), ("targets",)), False

    def encoder(
        self,
        vocabulary: Vocabulary,
        *,
        chat: bool = False,
        separator: str = " ",
        objective: str | None = None,
        system_prompt: str | None = None,
        template_args: Mapping[str, Any] | None = None,
    ) -> Encoder:
        if chat or objective == "language_model":
            raise ValueError(
                "CHAT, MESSAGES and the OBJECTIVE 'language_model' are for decoder-only models, "
                "and this model is none. Use templates, or the OBJECTIVE 'span_corruption'."
            )
        return Apart(vocabulary)

    def fit(
        self,
        tokenized: Tokenized,
        encoder: Encoder,
        limits: Lengths,
        cut_start: bool | None,
        name_of: Callable[[Place], str] = str,
    ) -> Fitted:
        return _FittedApart(tokenized, encoder, limits, cut_start, name_of)

    def layout(self, widths: Widths) -> "ApartRows":
        return ApartRows(dict(zip(FEATURES, widths, strict=True)))

    def room_in_context(self, batch: Batch) -> None:
        return None


@dataclasses.dataclass(frozen=True)
class ApartRows:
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


class _FittedApart(Fitted):
    scores_with_prediction = True

    def for_training(self, *, pack: bool) -> LossRows:
        counts = count_lengths([self.lengths])
        report_truncation(counts, self.limits, "train", "")
        layout = self.layout(training_lengths(counts, self.limits), pack=pack)
        self._require_room(layout)
        return LossRows(self.tokenized, len(self), layout, layout.lengths, self.limited)

    def check_for_evaluation(self, task: str) -> None:
        self._require_room(self._full_rows)
        report_truncation(count_lengths([self.lengths]), self.limits, "validation", task)

    def for_loss(self, task: str, *, any_layout: bool) -> LossRows:
        widths = packed_lengths(self.kept, self.widths) if any_layout else self.widths
        layout = self.layout(widths, pack=any_layout)
        return LossRows(self.tokenized, len(self), layout, self.widths, self.limited)

    def for_prediction(self, decode_length: int, room: int, *, with_targets: bool) -> Features:
        return _Pairs(self, None if with_targets else decode_length)

    def for_scoring(self, *, by_token: bool) -> Likelihoods:
        return _RowPerChoice(self)

    def likely_room(self) -> np.ndarray:
        return room_for(self.sizes["inputs"])

    def scores_whole_targets(self) -> bool:
        return self.sizes["targets"].max() <= self.widths["targets"]

    def __getitem__(self, number: int) -> Example:
        return self._full_rows.cut(self.tokenized[number])

    @property
    def kept(self) -> Sizes:
        return {name: np.minimum(sizes, self.widths[name]) for name, sizes in self.sizes.items()}

    def layout(self, widths: Lengths, *, pack: bool) -> ApartRows:
        return ApartRows(widths, pack, self.tokenized.uses_id_0, bool(self.cut_start))

    def to_batch(self, examples: Iterable[Example], widths: Widths) -> dict[str, np.ndarray]:
        layout = self.layout(dict(zip(FEATURES, widths, strict=True)), pack=False)
        return layout.to_batch([[example] for example in examples])

    def _require_room(self, layout: ApartRows) -> None:
        sizes, kept = self.lengths[:, 0], layout.lengths["inputs"]
        require_room_for_templates(self.tokenized, sizes, kept, layout, self.name_of)

    @functools.cached_property
    def _full_rows(self) -> ApartRows:
        return self.layout(self.widths, pack=False)


class _Pairs:
    """`Features`. With a `decode_length`, the targets are blank, and that wide."""

    def __init__(self, examples: _FittedApart, decode_length: int | None) -> None:
        self._examples, self._hide_targets = examples, decode_length is not None
        self.lengths = np.stack(list(examples.kept.values()), axis=1)
        self.limits = examples.widths["inputs"], decode_length or examples.widths["targets"]
        self.digest = examples.digest((self.limits, self._hide_targets, examples.cut_start))

    def batch(self, numbers: np.ndarray, widths: Widths) -> dict[str, np.ndarray]:
        examples = [self._examples[number] for number in numbers.tolist()]
        if self._hide_targets:
            examples = [example._replace(targets=example.targets[:0]) for example in examples]
        return self._examples.to_batch(examples, widths)


class _RowPerChoice(Likelihoods):
    def __init__(self, examples: _FittedApart) -> None:
        self._examples = examples
        super().__init__(examples)

    def requests(self, number: int) -> list[Request]:
        inputs, targets, *_ = self._examples[number]
        # Choices stay whole, since those that are cut might no longer differ.
        choices = self._examples.tokenized.choices(number) or [targets]
        return [Request(inputs, {n: choice}) for n, choice in enumerate(choices)]

    def sizes(self, request: Request) -> tuple[int, int]:
        return len(request.prompt), sum(map(len, request.branches.values()))

    def first_scored(self, request: Request) -> int:
        return 0

    def to_batch(self, requests: Sequence[Request], widths: Widths) -> dict[str, np.ndarray]:
        examples = (Example(each.prompt, *each.branches.values()) for each in requests)
        return self._examples.to_batch(examples, widths)


def for_span_corruption(
    documents: Source, limits: Lengths, vocabulary: Vocabulary, vocab_size: int | None, seed: int
) -> tuple[Source, ApartRows]:
    """The examples of that objective, each of which fills a row, and their layout."""
    inputs = limits.get("inputs", USUAL_WIDTH)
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
    return examples, ApartRows(lengths, pack=False, with_lengths=examples.uses_id_0)


class SpanCorruption:
    """A `Source` for T5's objective (Raffel et al. 2020).

    The targets of `source` are joined, without their EOS, and divided so that each input has at
    most `input_length` tokens. Random spans then move to the target, each behind a sentinel.
    """

    def __init__(
        self,
        source: Source,
        lengths: np.ndarray,
        input_length: int,
        vocabulary: Vocabulary,
        vocab_size: int | None,
        seed: int,
    ) -> None:
        self._source, self._seed, self._eos_id = source, seed % 2**32, vocabulary.eos_id
        self._starts = np.concatenate([[0], (lengths[:, 1] - 1).cumsum()])
        if self._starts[-1] < 2 or input_length < 4:
            raise ValueError("Span corruption needs 2 tokens of text, and inputs of 4 or more.")
        self._size = input_length - 1  # Of a text, before it is corrupted.
        while _sizes(self._size + 1)[0] <= input_length:
            self._size += 1
        self._sentinels = _sentinels(vocabulary, vocab_size, _noise_and_spans(self._size)[1])
        self.digest = f"{source.digest} corrupted in texts of {self._size}"
        self.uses_id_0 = source.uses_id_0

    def __len__(self) -> int:
        # A last token that is alone cannot be corrupted.
        return int(self._starts[-1] - 2) // self._size + 1

    def __getitem__(self, number: int, /) -> Example:
        return self.in_epoch(number, 0)

    def in_epoch(self, number: int, epoch: int) -> Example:
        """Each epoch hides other spans."""
        tokens = self._text(number)
        random = np.random.RandomState([self._seed, epoch, number])  # The same in every NumPy.
        noise, spans = _noise_and_spans(len(tokens))
        kept, hidden = _split(len(tokens) - noise, spans, random), _split(noise, spans, random)
        parts = np.split(tokens, np.stack([kept, hidden], axis=1).cumsum()[:-1])
        inputs, targets = [], []
        for span, sentinel in enumerate(self._sentinels[:spans]):
            inputs += [*parts[2 * span], sentinel]
            targets += [sentinel, *parts[2 * span + 1]]
        ending = [self._eos_id]
        return Example(np.array(inputs + ending, np.int32), np.array(targets + ending, np.int32))

    def lengths(self) -> Iterator[np.ndarray]:
        lengths = np.tile(_sizes(self._size), (len(self), 1))
        lengths[-1] = _sizes(len(self._text(len(self) - 1)))
        yield lengths

    def _text(self, number: int) -> np.ndarray:
        start, end = number * self._size, min((number + 1) * self._size, self._starts[-1])
        first, last = np.searchsorted(self._starts, [start, end - 1], "right") - 1
        documents = [self._source[each].targets[:-1] for each in range(first, last + 1)]
        documents[0] = documents[0][start - self._starts[first] :]
        return np.concatenate([tokens[: self._size] for tokens in documents])[: end - start]


def _noise_and_spans(size: int) -> tuple[int, int]:
    noise = min(max(round(size * _NOISE), 1), size - 1)
    return noise, max(round(noise / _MEAN_SPAN), 1)


def _sizes(size: int) -> tuple[int, int]:
    """Of the input and the target that a text of so many tokens gives."""
    noise, spans = _noise_and_spans(size)
    return size - noise + spans + 1, noise + spans + 1


def _split(total: int, parts: int, random: np.random.RandomState) -> np.ndarray:
    """Positive sizes with that sum, each way as likely as any other."""
    ends = np.sort(random.permutation(total - 1)[: parts - 1] + 1)
    return np.diff([0, *ends, total])


def _sentinels(vocabulary: Vocabulary, vocab_size: int | None, count: int) -> Sequence[int]:
    """`<extra_id_N>`, or else the embedding's last rows, if the vocabulary leaves them free."""
    named = [vocabulary.encode(f"<extra_id_{number}>") for number in range(count)]
    if all(len(ids) == 1 and "<extra_id_" in vocabulary.decode(ids) for ids in named):
        return [ids[0] for ids in named]
    if vocab_size is None or vocab_size - count < vocabulary.vocab_size:
        raise ValueError(
            f"Span corruption needs {count} sentinels, up to <extra_id_{count - 1}>. "
            f"Give the model a `vocab_size` of {vocabulary.vocab_size + count} or more, or "
            "lower the inputs of TASK_FEATURE_LENGTHS."
        )
    return range(vocab_size - 1, vocab_size - 1 - count, -1)
