"""SQuAD's exact match and F1, which ignore case, punctuation and articles."""

import collections
import re
import string

from t5x_metrics._src.scoring.labels import squeeze
from t5x_metrics._src.scoring.scripts import FEW, needs_spaces, refuse_above
from t5x_metrics._src.scoring.text_metric import (
    Row,
    TargetCheck,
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
