"""SQuAD's exact match and F1, which ignore case, punctuation and articles."""

import collections
import re
import string

from t5x_metrics._src.scoring.scripts import needs_spaces
from t5x_metrics._src.scoring.text_metric import (
    Row,
    TextMetric,
    best_of_references,
    mean,
    references,
)

_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def word_f1(target: str, prediction: str) -> float:
    """As in SQuAD 2.0, an empty answer matches only an empty one."""
    wanted = collections.Counter(_answer_words(target))
    given = collections.Counter(_answer_words(prediction))
    total = wanted.total() + given.total()
    return 2 * (wanted & given).total() / total if total else 1.0


def _answer_words(text: str) -> list[str]:
    return re.sub(r"\b(a|an|the)\b", " ", text.lower().translate(_NO_PUNCTUATION)).split()


def _exact_match(target: str, prediction: str) -> bool:
    return _answer_words(target) == _answer_words(prediction)


def _answers(row: Row) -> list[str]:
    """As in SQuAD 2.0, an answer with no words counts only where there is no other."""
    return [answer for answer in references(row) if _answer_words(answer)] or [""]


EXACT_MATCH = TextMetric(
    needs="prediction",
    row_statistics=best_of_references(_exact_match, of=_answers),
    reducer=mean,
    higher_is_better=True,
    is_proportion=True,
)
F1 = TextMetric(
    needs="prediction",
    row_statistics=best_of_references(word_f1, of=_answers),
    reducer=mean,
    higher_is_better=True,
    target_checks=[needs_spaces("squad_f1", instead="`rouge1`, which is F1 over characters there")],
)
