"""Metrics that compare words: SQuAD's, error rates and ROUGE.

rouge-score fills a table of all pairs of words for `rougeL` and `rougeLsum`. Here a column of that
table is the bits of one integer (Hyyrö 2004), which gives its results in linear memory.
"""

import collections
import functools
import math
import re
import string
import types
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np
import regex

from t5x_metrics._src.scoring.resampling import Measure, totals_of
from t5x_metrics._src.scoring.spelling import squeeze
from t5x_metrics._src.scoring.text_metric import (
    Misfits,
    Row,
    TargetCheck,
    TextMetric,
    best_of_references,
    mean,
    of_one_reference,
    references,
)

if TYPE_CHECKING:
    from rouge_score.rouge_scorer import RougeScorer

# The contents of character classes.
KANA = r"\p{Hiragana}\p{Katakana}"
UNSPACED_ALPHABETS = (
    r"\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tai_Le}\p{New_Tai_Lue}\p{Tai_Tham}\p{Tai_Viet}"
    r"\p{Javanese}\p{Balinese}\p{Yi}"
)
UNSPACED = r"\p{Han}" + KANA + UNSPACED_ALPHABETS
TIBETAN = r"\p{Tibetan}"  # Punctuation sets its syllables apart, and no space does.
FEW, MOST = 0.05, 0.5  # Shares of the targets.
_SYLLABLES_OF_A_WORD = 4  # On average at most, in a text whose words someone has set apart.
_SYLLABLE = regex.compile(rf"[\p{{Han}}{KANA}]")
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
# A token is a run of letters, or one letter of a script that is written without spaces.
_LETTER = r"\p{L}\p{M}\p{N}"
_TOKEN = regex.compile(rf"(?V1)[[{_LETTER}]--[{UNSPACED}]]+|[{_LETTER}]")
_MOST_KEPT = 512  # Integers of one kind, each with a bit for each word of the target.
_REVERSED_BYTES = bytes(int(f"{byte:08b}"[::-1], 2) for byte in range(256))


def is_unspaced(text: str, scripts: str = UNSPACED, *, if_short: bool = False) -> bool:
    """Whether `text` is mainly in these scripts, with no spaces between its words.

    A short text without a space may be one word or several, and `if_short` is the answer then.

    >>> is_unspaced("今天天气很好"), is_unspaced("今天 天气 很 好"), is_unspaced("To go to 北京")
    (True, False, False)
    """
    if text.isascii():
        return False
    letter = regex.compile(rf"(?V1)[[{scripts}]&&\p{{L}}]")
    by_word = [letter.findall(word) for word in text.split()]
    letters, other_words = "".join(map("".join, by_word)), by_word.count([])
    if len(letters) < max(2, other_words):
        return False
    syllables = (len(letters) + len(_SYLLABLE.findall(letters))) / 2  # An alphabet takes two.
    is_long = syllables > _SYLLABLES_OF_A_WORD * (len(by_word) - other_words)
    return is_long or (if_short and len(by_word) == 1)


def refuse_above(
    share: float, is_misfit: Callable[[str], bool], name: str, fault: str, instead: str
) -> TargetCheck:
    """Refuses the metric `name` if it misfits half the targets, or several and over `share`."""

    def verdict(misfits: Misfits) -> None:
        number, total, _ = misfits
        if number > max(1, share * total) or 0 < total <= 2 * number:
            raise ValueError(
                f"`{name}` does not fit {number} of {total} targets, such as "
                f"{misfits.examples[0][:40]!r}: {fault}. In METRICS, use {instead}."
            )

    return TargetCheck(lambda target: not is_misfit(target), verdict, judges_slices=True)


def needs_spaces(name: str, instead: str, scripts: str = UNSPACED + TIBETAN) -> list[TargetCheck]:
    """Short texts count only where they are the rule, since any set may hold foreign names."""
    fault = "they have no spaces between their words, so it would take a phrase for one word"
    misfit = functools.partial(is_unspaced, scripts=scripts)
    return [
        refuse_above(MOST, functools.partial(misfit, if_short=True), name, fault, instead),
        refuse_above(FEW, misfit, name, fault, instead),
    ]


def word_f1(target: str, prediction: str) -> float:
    """As in SQuAD 2.0, an empty answer matches only an empty one."""
    wanted = collections.Counter(_answer_words(target))
    given = collections.Counter(_answer_words(prediction))
    total = wanted.total() + given.total()
    return 2 * (wanted & given).total() / total if total else 1.0


def _answer_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", squeeze(text).lower().translate(_NO_PUNCTUATION)).split()


def _exact_match(target: str, prediction: str) -> bool:
    return _answer_words(target) == _answer_words(prediction)


def _answers(row: Row) -> list[str]:
    """As in SQuAD 2.0, an answer with no words counts only where there is no other."""
    return [answer for answer in references(row) if _answer_words(answer)] or [""]


def _needs_words(name: str) -> TargetCheck:
    """An empty target is SQuAD 2.0's way to say that there is no answer."""
    return refuse_above(
        FEW,
        lambda target: bool(target.strip()) and not _answer_words(target),
        name,
        fault="it drops their punctuation and articles, so an empty answer would count as right",
        instead="`accuracy`",
    )


EXACT_MATCH = TextMetric(
    needs="prediction",
    row_statistics=best_of_references(_exact_match, of=_answers),
    reducer=mean,
    higher_is_better=True,
    target_checks=[_needs_words("squad_em")],
    is_proportion=True,
)
F1 = TextMetric(
    needs="prediction",
    row_statistics=best_of_references(word_f1, of=_answers),
    reducer=mean,
    higher_is_better=True,
    target_checks=[
        _needs_words("squad_f1"),
        *needs_spaces("squad_f1", instead="`rouge1`, which is F1 over characters there"),
    ],
)


def _rate(edits: np.ndarray) -> Measure:
    totals = totals_of(edits)

    def measure(counts: np.ndarray) -> float:
        missed, inserted, hits = totals(counts)
        target_length = missed + hits
        return 100 * (missed + inserted) / target_length if target_length else math.nan

    return measure


def _error_rate(name: str, *, of_words: bool) -> TextMetric:
    def edits(target: str, prediction: str) -> list[float]:
        import jiwer

        align = jiwer.process_words if of_words else jiwer.process_characters
        aligned = align([squeeze(target)], [squeeze(prediction)])
        return [aligned.substitutions + aligned.deletions, aligned.insertions, aligned.hits]

    def require_some_text(misfits: Misfits) -> None:
        if misfits.number == misfits.total:
            raise ValueError(
                f"`{name}` is undefined, as every target is empty. Mend TARGET_TEMPLATE."
            )

    checks = [TargetCheck(lambda target: bool(target.strip()), require_some_text)]
    if of_words:
        checks += needs_spaces(name, instead="`cer`")
    return TextMetric(
        needs="prediction",
        row_statistics=of_one_reference(edits),
        reducer=_rate,
        higher_is_better=False,
        target_checks=checks,
        takes_references=False,
        bounds=(0, math.inf),
    )


WER = _error_rate("wer", of_words=True)
CER = _error_rate("cer", of_words=False)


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
