"""BLEU and chrF, and the only use of sacrebleu's private methods.

They are the two that its own significance tests call. Its public ones would tokenise every text
again for each resample. tests/text/test_metrics.py holds the results to those public ones.
"""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import numpy as np

from t5x_metrics._src.scoring.bootstrap import Measure, totals_of
from t5x_metrics._src.scoring.text_metric import TextMetric

if TYPE_CHECKING:
    from sacrebleu.metrics.base import Metric


@functools.cache
def _bleu() -> "Metric":
    import sacrebleu

    return sacrebleu.BLEU(tokenize="intl", force=True)


@functools.cache
def _chrf() -> "Metric":
    import sacrebleu

    return sacrebleu.CHRF()


def _metric(scorer: Callable[[], "Metric"]) -> TextMetric:
    def ngram_counts(target: str, prediction: str) -> list[float]:
        (statistics,) = scorer()._extract_corpus_statistics([prediction], [[target]])
        return statistics

    def corpus_score(statistics: np.ndarray) -> Measure:
        totals = totals_of(statistics)
        return lambda counts: scorer()._compute_score_from_stats(totals(counts)).score

    return TextMetric("prediction", ngram_counts, corpus_score, higher_is_better=True)


BLEU = _metric(_bleu)
CHRF = _metric(_chrf)
