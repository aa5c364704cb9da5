"""BLEU and chrF, and the only use of sacrebleu's private methods.

They are the two that its own significance tests call. Its public ones would tokenise every text
again for each resample. tests/text/test_metrics.py holds the results to those public ones.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import numpy as np

from t5x_metrics._src.scoring import words
from t5x_metrics._src.scoring.resampling import Measure
from t5x_metrics._src.scoring.text_metric import Misfits, Row, TargetCheck, TextMetric, references

if TYPE_CHECKING:
    import sacrebleu
    from sacrebleu.metrics.base import Metric

_LONGEST_NGRAM = 4
# By tokeniser, the scripts that it does not split into words.
_UNSPLIT_SCRIPTS = {
    "intl": words.UNSPACED,
    "13a": words.UNSPACED + words.TIBETAN,
    "none": words.UNSPACED + words.TIBETAN,
    "zh": words.KANA + words.UNSPACED_ALPHABETS + words.TIBETAN,
    "ja-mecab": words.UNSPACED_ALPHABETS + words.TIBETAN,
    "ko-mecab": words.UNSPACED + words.TIBETAN,
}
_INSTEAD = (
    "`bleu/zh` for Chinese, `bleu/ja-mecab` for Japanese, or `bleu/char` or `chrf` for any script"
)


def tokenizers() -> list[str]:
    import sacrebleu

    return list(sacrebleu.BLEU.TOKENIZERS)


@functools.cache
def _bleu(tokenizer: str) -> "sacrebleu.BLEU":
    import sacrebleu

    try:
        return sacrebleu.BLEU(tokenize=tokenizer, force=True)
    except (ImportError, OSError, RuntimeError) as error:  # A package or a model is missing.
        reason = " ".join(str(error).split())
        raise ValueError(f"sacreBLEU cannot make the tokeniser {tokenizer!r}: {reason}") from error


@functools.cache
def _chrf(word_order: int = 0) -> "Metric":
    import sacrebleu

    return sacrebleu.CHRF(word_order=word_order)


@functools.cache
def _ter() -> "Metric":
    import sacrebleu

    return sacrebleu.TER()


def _metric(scorer: Callable[[], "Metric"], checks: Sequence[TargetCheck] = ()) -> TextMetric:
    def ngram_counts(row: Row) -> list[float]:
        streams = [[reference] for reference in references(row)]
        (statistics,) = scorer()._extract_corpus_statistics([row["prediction"]], streams)
        return statistics

    def corpus_score(statistics: np.ndarray) -> Measure:
        def measure(counts: np.ndarray) -> float:
            totals = np.einsum("ij,i", statistics, counts).tolist()  # In float64, with no copy.
            return scorer()._compute_score_from_stats(totals).score

        return measure

    return TextMetric(
        needs="prediction",
        row_statistics=ngram_counts,
        reducer=corpus_score,
        higher_is_better=True,
        target_checks=checks,
        keeps_counts=True,
    )


def _bleu_metric(name: str, tokenizer: str) -> TextMetric:
    unsplit = _UNSPLIT_SCRIPTS.get(tokenizer)

    def is_long_enough(target: str) -> bool:
        tokenize = _bleu(tokenizer).tokenizer  # Refuses a missing one before any training.
        if len(target.split()) >= _LONGEST_NGRAM:
            return True
        return len(tokenize(target).split()) >= _LONGEST_NGRAM

    def refuse_if_all_are_short(misfits: Misfits) -> None:
        if misfits.total and misfits.number == misfits.total:
            raise ValueError(
                f"`{name}` counts runs of four words, and no target has one, so even right "
                "predictions would score 0. In METRICS, use `chrf` or `accuracy`."
            )

    checks = words.needs_spaces(name, _INSTEAD, unsplit) if unsplit else []
    checks.append(TargetCheck(is_long_enough, refuse_if_all_are_short))
    return _metric(functools.partial(_bleu, tokenizer), checks)


def bleu_with(tokenizer: str) -> TextMetric | None:
    """None if sacreBLEU has no tokeniser of that name."""
    return _bleu_metric(f"bleu/{tokenizer}", tokenizer) if tokenizer in tokenizers() else None


BLEU = _bleu_metric("bleu", "intl")
BLEU_13A = _bleu_metric("bleu/13a", "13a")
CHRF = _metric(_chrf)
CHRF_WITH_WORDS = _metric(functools.partial(_chrf, 2))
TER = dataclasses.replace(
    _metric(_ter), higher_is_better=False, bounds=(0, math.inf), keeps_counts=False
)
