"""Finds the texts that a vocabulary cannot hold.

Ordinary text has a few unknown characters: 1 in 5,000 of WMT14's German, under T5's vocabulary.
"""

import collections
import logging
import unicodedata
from collections.abc import Iterable, Sequence

from t5x_metrics._src.data.files.pairs import Pair
from t5x_metrics._src.data.files.tables import Place, Table
from t5x_metrics._src.data.vocabulary import StoredVocabulary, Vocabulary, lost_characters

_logger = logging.getLogger(__name__)
MANY_ROWS = 0.1
_MUCH, _TOO_MUCH_TO_TRAIN, _MOST = 0.02, 0.05, 0.5  # Of the characters.
_SHOWN = 12
_WAY_OUT = "Use a model whose vocabulary has them, add tokens for them, or replace them."


class _Losses:
    """Of the texts that do not come back from their tokens."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.unknown_id = getattr(vocabulary, "unk_id", None)
        if self.unknown_id in (vocabulary.eos_id, getattr(vocabulary, "bos_id", None)):
            self.unknown_id = None  # A vocabulary of bytes has no use for one of its own.
        named = vocabulary.named_tokens() if isinstance(vocabulary, StoredVocabulary) else {}
        self._named = set(named.values())
        self.rows = self.unknown = self.size = 0
        self._characters = collections.Counter[str]()

    def add(self, text: str, ids: Sequence[int]) -> int | None:
        """Returns how many characters are unknown, or `None` if the text comes back as it is."""
        vocabulary = self._vocabulary
        if vocabulary.decode(ids).split() == text.split():
            return None
        # A chat's template may have changed it, and one that spells EOS or the like means that.
        for name in self._named:
            text = text.replace(name, "")
        kept = [token for token in vocabulary.encode(text) if token != self.unknown_id]
        lost = lost_characters(vocabulary, text, kept)
        if not lost:
            return None
        self.rows += 1
        self._characters.update(lost)
        unknown = (_folded(text) - _folded(vocabulary.decode(kept))).total()
        self.unknown += unknown
        return unknown

    @property
    def share(self) -> float:
        return min(self.unknown / max(self.size, 1), 1)

    def __str__(self) -> str:
        return " ".join(repr(character) for character, _ in self._characters.most_common(_SHOWN))


def _folded(text: str) -> collections.Counter[str]:
    """A character that comes back in another case or form is not unknown."""
    return collections.Counter("".join(unicodedata.normalize("NFKC", text).casefold().split()))


class VocabularyCheck:
    """Counts inputs with unknown tokens, and targets that do not come back from their tokens."""

    def __init__(self, table: Table, vocabulary: Vocabulary) -> None:
        self._table, self._count = table, 0
        self._inputs, self._targets = _Losses(vocabulary), _Losses(vocabulary)
        self._first: dict[_Losses, Place] = {}
        self._writable: set[str] = set()  # Of the first few, since labels repeat.

    def add(self, pair: Pair, input_ids: Sequence[int], target_ids: Sequence[int]) -> None:
        inputs, targets = self._inputs, self._targets
        self._count += 1
        inputs.size += len(pair.input)
        targets.size += len(pair.target)
        if inputs.unknown_id in input_ids and inputs.add(pair.input, input_ids) is not None:
            self._first.setdefault(inputs, pair.place)
        if pair.target in self._writable:
            return
        if targets.add(pair.target, target_ids) is not None:
            self._first.setdefault(targets, pair.place)
        elif len(self._writable) < 1000:
            self._writable.add(pair.target)

    def finish(self, *, trained: bool) -> None:
        """An evaluation's results are right in any case: the model cannot read or write those."""
        inputs, targets = self._inputs, self._targets
        sides = (targets, "targets", _TOO_MUCH_TO_TRAIN), (inputs, "inputs", _MOST)
        for losses, name, limit in sides:
            if trained and losses.share > limit:
                raise ValueError(
                    f"{self._table.name_of(self._first[losses])}: the vocabulary lacks "
                    f"{losses.share:.0%} of the {name}' characters, here first, so the model would "
                    f"be trained on its unknown token in their place: {losses}. {_WAY_OUT}"
                )
        flaw = f"whose input has tokens that the vocabulary lacks: {inputs}."
        self._report(inputs, flaw, is_surprising=inputs.share > _MUCH)
        flaw = (
            "whose target no model could write, since the vocabulary lacks or changes some of it: "
            f"{targets}. Change those targets, or add tokens for them."
        )
        self._report(targets, flaw, is_surprising=targets.rows > MANY_ROWS * self._count)

    def _report(self, losses: _Losses, flaw: str, *, is_surprising: bool) -> None:
        if losses.rows:
            where = self._table.name_of(self._first[losses])
            level = logging.WARNING if is_surprising else logging.INFO
            _logger.log(level, "%s: the first of %d row(s) %s", where, losses.rows, flaw)


def require_scorable(
    vocabulary: Vocabulary,
    targets: Iterable[tuple[str, str, Sequence[int]]],
    *,
    per_byte: bool = False,
) -> None:
    """An unknown token is as likely whatever it stands for, and one stands for a whole sentence.

    Args:
      vocabulary: the model's.
      targets: the name, the text and the ids of each text that is scored.
      per_byte: for `bits_per_byte`, which takes every byte as predicted.
    """
    losses, first = _Losses(vocabulary), None
    given = scored = 0  # Bytes.

    def refusal(name: str | None) -> ValueError:
        return ValueError(
            f"{name}: the vocabulary lacks {losses}, so a likelihood would be that of its unknown "
            f"token, and not of the text. {_WAY_OUT}"
        )

    for name, text, ids in targets:
        losses.size += len(text)
        if (per_byte or losses.unknown_id in ids) and (unknown := losses.add(text, ids)):
            first = first or name
            if (per_byte and losses.unknown_id in ids) or unknown > _MOST * _folded(text).total():
                raise refusal(name)
        if per_byte and vocabulary.eos_id not in ids:
            given += len(text.encode())
            scored += len(vocabulary.decode(ids).encode())
    if losses.share > _MUCH:
        raise refusal(first)
    if scored < (1 - _MUCH) * given:
        raise ValueError(
            f"`bits_per_byte` needs a tokeniser that keeps the text, and this one keeps {scored} "
            f"of the targets' {given} bytes, as by merging white space. Use `perplexity`."
        )
