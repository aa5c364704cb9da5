"""ROUGE: the mean F-measure, without stemming."""

import functools
import types
from typing import TYPE_CHECKING

import regex

from t5x_metrics._src.scoring.scripts import UNSPACED, warn_unless
from t5x_metrics._src.scoring.text_metric import TextMetric, best_of_references, mean

if TYPE_CHECKING:
    from rouge_score.rouge_scorer import RougeScorer

# A token is a run of letters, or one letter of a script that is written without spaces.
_LETTER = r"\p{L}\p{M}\p{N}"
_TOKEN = regex.compile(rf"(?V1)[[{_LETTER}]--[{UNSPACED}]]+|[{_LETTER}]")


def _tokenize(text: str) -> list[str]:
    """rouge-score's tokeniser drops all but a-z and 0-9. This one equals it on ASCII."""
    return _TOKEN.findall(text.lower())


@functools.cache
def _scorer(kind: str) -> "RougeScorer":
    from rouge_score.rouge_scorer import RougeScorer

    return RougeScorer([kind], tokenizer=types.SimpleNamespace(tokenize=_tokenize))


def _metric(kind: str, fewest_tokens: int) -> TextMetric:
    def f_measure(target: str, prediction: str) -> float:
        return _scorer(kind).score(target, prediction)[kind].fmeasure

    has_tokens = warn_unless(
        lambda target: len(_tokenize(target)) >= fewest_tokens,
        kind,
        fault=f"have fewer than {fewest_tokens} word(s) of letters or digits",
        remedy="Even a right prediction scores 0 there. `chrf` and `accuracy` take any text.",
    )
    return TextMetric(
        "prediction",
        best_of_references(f_measure),
        mean,
        higher_is_better=True,
        target_checks=[has_tokens],
    )


ROUGE_1 = _metric("rouge1", fewest_tokens=1)
ROUGE_2 = _metric("rouge2", fewest_tokens=2)
ROUGE_L = _metric("rougeL", fewest_tokens=1)
ROUGE_LSUM = _metric("rougeLsum", fewest_tokens=1)
