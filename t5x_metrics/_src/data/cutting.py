"""What a long input loses when the user asks for a cut: the data's text, and no template's."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from t5x_metrics._src.data.encoders import Chat, Encoded, Encoder, Ids, Joined
from t5x_metrics._src.data.files.pairs import Pair
from t5x_metrics._src.data.source import Example


def cut_input(example: Example, limit: int, from_start: bool, spared: Sequence[int]) -> Example:
    """Earlier shots or exchanges go first, whole and oldest first. Then the longest texts shrink.

    The template and the `spared` positions stay, so the result may be longer than `limit`.
    """
    excess = len(example.inputs) - limit
    if excess <= 0:
        return example
    is_text = np.ones(len(example.inputs), bool)
    is_kept = is_text.copy()
    is_text[example.template_inputs] = is_text[list(spared)] = False
    is_trained = np.zeros_like(is_kept)
    is_trained[example.trained_inputs] = True
    if len(starts := example.question_starts):
        # From one question's first token to another's, so that the same header precedes it.
        end = starts[min(np.searchsorted(starts, starts[0] + excess), len(starts) - 1)]
        is_kept[starts[0] : end] = False
        excess -= end - starts[0]
    if excess > 0:
        is_lost = _ends_of_the_longest(is_text & is_kept, excess, from_start)
        is_kept &= ~is_lost
        if is_lost[is_trained].any():  # A reply that is cut would teach the model to stop short.
            is_trained[:] = False
    return Example(example.inputs[is_kept], example.targets, np.flatnonzero(is_trained[is_kept]))


def _ends_of_the_longest(is_text: np.ndarray, count: int, from_start: bool) -> np.ndarray:
    """The `count` tokens that lie deepest in their run of text. Each run keeps one at least."""
    order = slice(None, None, -1 if from_start else 1)
    is_text, positions = is_text[order], np.arange(len(is_text))
    depths = positions - np.maximum.accumulate(np.where(is_text, -1, positions))
    is_lost = np.zeros_like(is_text)
    is_lost[np.argsort(depths, kind="stable")[-count:]] = True
    return (is_lost & (depths > 1))[order]


def mark_template(encoder: Encoder, pair: Pair, encoded: Encoded) -> Encoded:
    """Adds which tokens INPUT_TEMPLATE wrote, and where each shot starts.

    Not every vocabulary tells its tokens' places in a text, so beginnings of it are encoded.
    """
    asked_at = pair.shot_ends[-1] if pair.shot_ends else 0
    has_own_text = sum(end - start for start, end in pair.column_spans) < len(pair.input) - asked_at
    if not pair.column_spans or not (has_own_text or pair.shot_ends):
        return encoded
    finder = _Finder(encoder, pair, encoded)
    if isinstance(encoder, Chat):  # Its shots are turns, and the question is a text of its own.
        starts, offset = encoded.question_starts, 0
    else:
        starts, offset = [finder.first_after(size) for size in (0, *pair.shot_ends)], asked_at
    is_template = np.zeros(len(encoded.inputs), bool)
    is_template[starts[-1] if len(starts) else 0 :] = True
    for start, end in pair.column_spans:
        is_template[finder.first_after(offset + start) : finder.all_within(offset + end)] = False
    is_template[list(encoded.template_inputs)] = True
    template = np.flatnonzero(is_template).tolist()
    return encoded._replace(template_inputs=template, question_starts=starts)


class _Finder:
    """Finds places among an input's tokens. A token that spans a place is the template's."""

    def __init__(self, encoder: Encoder, pair: Pair, encoded: Encoded) -> None:
        self._encoder, self._ids = encoder, encoded.inputs
        self._pair = dataclasses.replace(pair, target="", choices=())
        self._text = pair.messages[-1]["content"] if pair.messages else pair.input
        self._end = self._end_of_text(encoded)
        self._questions = encoded.question_starts

    def all_within(self, size: int) -> int:
        """How many tokens lie before the end of the text's first `size` characters."""
        if size == len(self._text):
            return self._end
        return _shared_length(self._ids, self._ids_of(self._text[:size]))

    def first_after(self, size: int) -> int:
        """The first token that has none of those characters, but for the space before a word."""
        before = self._ids_of(self._text[:size].rstrip(" "))
        position = _shared_length(self._ids, before)
        if not size:
            return position
        position += position < len(before)
        decode = self._encoder.vocabulary.decode
        # At the end of a text, line breaks may be joined or trimmed.
        while position < self._end and decode([self._ids[position]]).isspace():
            position += 1
        return position

    def _ids_of(self, text: str) -> Ids:
        """Up to the text's last token, as if it were the whole input."""
        if not text and isinstance(self._encoder, Chat):
            return self._ids[: self._questions[-1]]
        if turns := self._pair.messages:
            turns = (*turns[:-1], {**turns[-1], "content": text})
        pair = dataclasses.replace(self._pair, input=text, messages=turns)
        (encoded,) = self._encoder.encode([pair])
        return encoded.inputs[: self._end_of_text(encoded)]

    def _end_of_text(self, encoded: Encoded) -> int:
        if isinstance(self._encoder, Joined):
            return len(encoded.inputs)
        if isinstance(self._encoder, Chat):
            text = np.delete(np.arange(len(encoded.inputs)), list(encoded.template_inputs))
            return int(text.max(initial=-1)) + 1
        return len(encoded.inputs) - 1  # EOS follows.


def _shared_length(a: Ids, b: Ids) -> int:
    pairs = enumerate(zip(a, b, strict=False))
    return next((position for position, (x, y) in pairs if x != y), min(len(a), len(b)))
