"""Finds the texts that a vocabulary cannot hold."""

import collections
from collections.abc import Sequence

from t5x_metrics._src.data.files.pairs import Finding, Pair
from t5x_metrics._src.data.files.tables import Table
from t5x_metrics._src.data.vocabulary import Vocabulary, lost_characters

_SHOWN = 12


class VocabularyCheck:
    """Counts inputs with unknown tokens, and targets that do not come back from their tokens."""

    def __init__(self, table: Table, vocabulary: Vocabulary) -> None:
        self._table, self._vocabulary = table, vocabulary
        self._unknown_id = getattr(vocabulary, "unk_id", None)
        if self._unknown_id in (vocabulary.eos_id, getattr(vocabulary, "bos_id", None)):
            self._unknown_id = None  # A vocabulary of bytes has no use for one of its own.
        self._inputs, self._targets = Finding(), Finding()
        self._lost_in_inputs = collections.Counter[str]()
        self._lost_in_targets = collections.Counter[str]()
        self._writable: set[str] = set()  # Of the last few, since labels repeat.

    def add(self, pair: Pair, input_ids: Sequence[int], target_ids: Sequence[int]) -> None:
        if self._unknown_id in input_ids:
            self._inputs.add(pair.place)
            self._lost_in_inputs.update(
                lost_characters(self._vocabulary, pair.input, input_ids) or ""
            )
        if pair.target in self._writable:
            return
        vocabulary = self._vocabulary
        lost = lost_characters(vocabulary, pair.target, target_ids)
        if lost is not None:  # A chat template may have added to it.
            lost = lost_characters(vocabulary, pair.target, vocabulary.encode(pair.target))
        if lost is not None:
            self._targets.add(pair.place)
            self._lost_in_targets.update(lost)
        elif len(self._writable) < 1000:
            self._writable.add(pair.target)

    def warn(self) -> None:
        self._inputs.warn(
            self._table,
            f"whose input has tokens that the vocabulary lacks{_listed(self._lost_in_inputs)}.",
        )
        self._targets.warn(
            self._table,
            "whose target no model could write, since the vocabulary lacks or changes some of it"
            f"{_listed(self._lost_in_targets)}. Change those targets, or add tokens for them.",
        )


def _listed(characters: collections.Counter[str]) -> str:
    commonest = " ".join(repr(character) for character, _ in characters.most_common(_SHOWN))
    return f": {commonest}" if commonest else ""
