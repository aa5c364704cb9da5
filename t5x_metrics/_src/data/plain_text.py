"""Examples that are made from documents: pieces for a decoder, and T5's span corruption."""

from collections.abc import Iterator, Sequence

import numpy as np

from t5x_metrics._src.data.source import Example, Source
from t5x_metrics._src.data.vocabulary import Vocabulary

_NOISE, _MEAN_SPAN = 0.15, 3  # T5's.


class Pieces:
    """A `Source` in which a document, whose input is one token, is split and not cut.

    Each piece has up to `width` of its tokens as targets, after the token before them.
    """

    def __init__(self, source: Source, lengths: np.ndarray, width: int) -> None:
        self._source, self._lengths, self._width = source, lengths, width
        self.digest, self.uses_id_0 = source.digest, source.uses_id_0
        inputs, targets = lengths.T
        counts = np.where(inputs == 1, -(-targets // width), 1)
        self._starts = np.concatenate([[0], counts.cumsum()])
        if len(self) > len(lengths):
            self.digest += f" in pieces of {width}"

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, number: int, /) -> Example:
        whole = int(np.searchsorted(self._starts, number, "right")) - 1
        example = self._source[whole]
        if len(example.inputs) > 1:
            return example
        start = (number - self._starts[whole]) * self._width
        before = example.targets[start - 1 : start] if start else example.inputs
        return Example(before, example.targets[start : start + self._width])

    def lengths(self) -> Iterator[np.ndarray]:
        counts = np.diff(self._starts)
        inputs, targets = self._lengths.repeat(counts, axis=0).T
        before = (np.arange(len(self)) - self._starts[:-1].repeat(counts)) * self._width
        targets = np.where(inputs == 1, np.minimum(targets - before, self._width), targets)
        yield np.stack([inputs, targets], axis=1)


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
