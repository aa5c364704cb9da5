"""Metrics of free text. Each library is imported on first use, to keep the start quick."""

import collections
import math
import re
import string
import types
from collections.abc import Sequence
from typing import Any

import numpy as np

from t5x_metrics._src.scoring.bootstrap import Measure, mean_of
from t5x_metrics._src.scoring.labels import squeeze

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = r"\p{L}\p{M}\p{N}"
_ROUGE_TOKEN = rf"(?V1)[[{_LETTER}]--[{_UNSPACED}]]+|[{_LETTER}]"


def bleu(targets: Sequence[str], predictions: Sequence[str]) -> Measure:
    import sacrebleu

    return _sacrebleu(sacrebleu.BLEU(tokenize="intl", force=True), targets, predictions)


def chrf(targets: Sequence[str], predictions: Sequence[str]) -> Measure:
    import sacrebleu

    return _sacrebleu(sacrebleu.CHRF(), targets, predictions)


def _sacrebleu(scorer: Any, targets: Sequence[str], predictions: Sequence[str]) -> Measure:
    # The two methods that sacrebleu's own significance tests use. One example at a time, since it
    # holds the n-grams of all the targets that it is given.
    pairs = zip(targets, predictions, strict=True)
    rows = [scorer._extract_corpus_statistics([p], [[t]])[0] for t, p in pairs]
    statistics = np.array(rows, np.float64)
    return lambda counts: scorer._compute_score_from_stats((counts @ statistics).tolist()).score


def rouge(kind: str, targets: Sequence[str], predictions: Sequence[str]) -> Measure:
    """The mean F-measure, without stemming."""
    import regex
    from rouge_score import rouge_scorer

    # rouge-score's tokeniser drops all but a-z and 0-9. This one equals it on ASCII.
    token = regex.compile(_ROUGE_TOKEN)
    tokenizer = types.SimpleNamespace(tokenize=lambda text: token.findall(text.lower()))
    scorer = rouge_scorer.RougeScorer([kind], tokenizer=tokenizer)
    pairs = zip(targets, predictions, strict=True)
    return mean_of([100 * scorer.score(t, p)[kind].fmeasure for t, p in pairs])


def error_rate(unit: str, targets: Sequence[str], predictions: Sequence[str]) -> Measure:
    """All edits over the length of all targets, in `words` or `characters`."""
    import jiwer

    align = getattr(jiwer, f"process_{unit}")
    pairs = zip(targets, predictions, strict=True)
    aligned = (align([squeeze(t)], [squeeze(p)]) for t, p in pairs)
    rows = [(a.substitutions + a.deletions, a.insertions, a.hits) for a in aligned]
    statistics = np.array(rows, np.float64)

    def measure(counts: np.ndarray) -> float:
        missed, inserted, hits = (counts @ statistics).tolist()
        return 100 * (missed + inserted) / (missed + hits) if missed + hits else math.nan

    return measure


def squad_em(targets: Sequence[str], predictions: Sequence[str]) -> Measure:
    pairs = zip(targets, predictions, strict=True)
    return mean_of([100 * (_answer_words(t) == _answer_words(p)) for t, p in pairs])


def squad_f1(targets: Sequence[str], predictions: Sequence[str]) -> Measure:
    return mean_of([100 * word_f1(t, p) for t, p in zip(targets, predictions, strict=True)])


def word_f1(target: str, prediction: str) -> float:
    """As in SQuAD 2.0, an empty answer matches only an empty one."""
    wanted, given = (collections.Counter(_answer_words(text)) for text in (target, prediction))
    total = wanted.total() + given.total()
    return 2 * (wanted & given).total() / total if total else 1.0


def _answer_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()
