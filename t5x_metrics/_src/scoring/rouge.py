"""ROUGE: the mean F-measure, without stemming."""

import functools
import types
from typing import TYPE_CHECKING

from t5x_metrics._src.scoring.text_metric import TextMetric, mean

if TYPE_CHECKING:
    from rouge_score.rouge_scorer import RougeScorer

# A token is a run of letters, or one letter of a script that is written without spaces.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
_LETTER = r"\p{L}\p{M}\p{N}"
_TOKEN = rf"(?V1)[[{_LETTER}]--[{_UNSPACED}]]+|[{_LETTER}]"


@functools.cache
def _scorer(kind: str) -> "RougeScorer":
    import regex
    from rouge_score.rouge_scorer import RougeScorer

    # rouge-score's tokeniser drops all but a-z and 0-9. This one equals it on ASCII.
    token = regex.compile(_TOKEN)
    tokenizer = types.SimpleNamespace(tokenize=lambda text: token.findall(text.lower()))
    return RougeScorer([kind], tokenizer=tokenizer)


def _metric(kind: str) -> TextMetric:
    def f_measure(target: str, prediction: str) -> list[float]:
        return [100 * _scorer(kind).score(target, prediction)[kind].fmeasure]

    return TextMetric("prediction", f_measure, mean, higher_is_better=True)


ROUGE_1 = _metric("rouge1")
ROUGE_2 = _metric("rouge2")
ROUGE_L = _metric("rougeL")
