"""ROUGE: the mean F-measure, without stemming.

rouge-score fills a table of all pairs of words for `rougeL` and `rougeLsum`. Here a column of that
table is the bits of one integer (Hyyrö 2004), which gives its results in linear memory.
"""

import collections
import functools
import math
import types
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import regex

from t5x_metrics._src.scoring.labels import squeeze
from t5x_metrics._src.scoring.scripts import FEW, MOST, UNSPACED, refuse_above
from t5x_metrics._src.scoring.text_metric import TextMetric, best_of_references, mean

if TYPE_CHECKING:
    from rouge_score.rouge_scorer import RougeScorer

# A token is a run of letters, or one letter of a script that is written without spaces.
_LETTER = r"\p{L}\p{M}\p{N}"
_TOKEN = regex.compile(rf"(?V1)[[{_LETTER}]--[{UNSPACED}]]+|[{_LETTER}]")
_MOST_KEPT = 512  # Integers of one kind, each with a bit for each word of the target.
_REVERSED_BYTES = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def _tokenize(text: str) -> list[str]:
    """rouge-score's tokeniser drops all but a-z and 0-9. This one equals it on ASCII."""
    return _TOKEN.findall(squeeze(text).lower())


class _Subsequences:
    """The longest common subsequences of some words with each sentence of a target, all at once.

    Bit `i` stands for `places[i]`, where a gap before each sentence stops the carries. In a column
    of the table, a bit is set if its word adds nothing to the subsequence's length.
    """

    def __init__(self, sentences: Sequence[Sequence[str]]) -> None:
        self._places = [word for sentence in sentences for word in ("", *sentence)]
        self._width = 8 * math.ceil(len(self._places) / 8)
        places_of = collections.defaultdict(list)
        for place, word in enumerate(self._places):
            places_of[word].append(place)
        kept = functools.lru_cache(_MOST_KEPT)
        self._matches = kept(lambda word: sum(1 << place for place in places_of.get(word, ())))
        self._words = (1 << len(self._places)) - 1 - self._matches("")

    def length(self, words: Sequence[str]) -> int:
        return (self._words ^ functools.reduce(self._next, words, self._words)).bit_count()

    def union(self, sentences: Sequence[Sequence[str]]) -> list[str]:
        """The target's words in any of the subsequences that rouge-score picks.

        The way back through the table runs against the carries, so its bits are reversed.
        """
        words = self._reversed(self._words)
        last_words, found = words & ~(words << 1), 0
        for sentence in sentences:
            cursors = last_words
            for word, column in self._backwards(self._words, sentence):
                matches = self._matches(word)
                # Each sentence's cursor passes the words that neither match nor add anything.
                passed = self._reversed(column & ~matches)
                cursors = (passed + cursors) & ~passed
                hits = cursors & self._reversed(matches)
                found |= hits
                cursors += hits
        bits = f"{found:0{self._width}b}"
        return [word for word, bit in zip(self._places, bits, strict=False) if bit == "1"]

    def _next(self, column: int, word: str) -> int:
        matches = column & self._matches(word)
        return ((column + matches) | (column ^ matches)) & self._words

    def _backwards(self, column: int, words: Sequence[str]) -> Iterator[tuple[str, int]]:
        """Each word with its column, the last first. Those that are not kept are made again."""
        size = math.ceil(len(words) / _MOST_KEPT)
        parts = []
        for start in range(0, len(words), size):
            part, before = words[start : start + size], column
            column = functools.reduce(self._next, part, before)
            parts.append((part, before, column))
        for part, before, after in reversed(parts):
            yield from [(part[0], after)] if size == 1 else self._backwards(before, part)

    def _reversed(self, bits: int) -> int:
        return int.from_bytes(bits.to_bytes(self._width // 8, "little").translate(_REVERSED_BYTES))


def _rouge_l(target: str, prediction: str) -> float:
    wanted, given = _tokenize(target), _tokenize(prediction)
    return 2 * _Subsequences([wanted]).length(given) / max(1, len(wanted) + len(given))


def _rouge_l_sum(target: str, prediction: str) -> float:
    wanted, given = (
        [words for words in map(_tokenize, text.split("\n")) if words]
        for text in (target, prediction)
    )
    found = collections.Counter(_Subsequences(wanted).union(given))
    hits = found & collections.Counter(word for sentence in given for word in sentence)
    return 2 * hits.total() / max(1, sum(map(len, [*wanted, *given])))


@functools.cache
def _scorer(kind: str) -> "RougeScorer":
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer([kind], tokenizer=types.SimpleNamespace(tokenize=_tokenize))


def _of_ngrams(kind: str) -> Callable[[str, str], float]:
    return lambda target, prediction: _scorer(kind).score(target, prediction)[kind].fmeasure


def _rouge(name: str, f_measure: Callable[[str, str], float], words: int = 1) -> TextMetric:
    """It scores a target of fewer than so many `words` 0."""
    refuse = functools.partial(refuse_above, name=name, instead="`chrf` or `accuracy`")
    zero = "so even a right prediction would score 0"
    checks = [
        refuse(FEW, lambda target: not _TOKEN.search(target), fault=f"they have no word, {zero}")
    ]
    if words > 1:  # Published figures include some such targets.
        fault = f"they have fewer than {words} words, {zero}"
        checks.append(refuse(MOST, lambda target: len(_tokenize(target)) < words, fault=fault))
    statistics = best_of_references(f_measure)
    return TextMetric("prediction", statistics, mean, higher_is_better=True, target_checks=checks)


ROUGE_1 = _rouge("rouge1", _of_ngrams("rouge1"))
ROUGE_2 = _rouge("rouge2", _of_ngrams("rouge2"), words=2)
ROUGE_L = _rouge("rougeL", _rouge_l)
ROUGE_LSUM = _rouge("rougeLsum", _rouge_l_sum)
