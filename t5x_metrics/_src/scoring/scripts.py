"""Finds targets that a metric cannot split into words, as in a script without spaces."""

import logging
from collections.abc import Callable

import regex

from t5x_metrics._src.scoring.text_metric import Misfits, TargetCheck

_logger = logging.getLogger(__name__)
# The contents of character classes.
UNSPACED_BUT_CHINESE = r"\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}"
UNSPACED = r"\p{Han}" + UNSPACED_BUT_CHINESE
_LETTERS_OF_A_WORD = 4  # On average at most, in a text whose words someone has set apart.
_SHARE_TO_MENTION = 0.05


def is_unspaced(text: str, scripts: str = UNSPACED) -> bool:
    """Whether `text` is mainly in these scripts, with no spaces between its words.

    >>> is_unspaced("今天天气很好"), is_unspaced("今天 天气 很 好"), is_unspaced("To go to 北京")
    (True, False, False)
    """
    if text.isascii():
        return False
    letter = regex.compile(rf"(?V1)[[{scripts}]&&\p{{L}}]")
    letters_by_word = [len(letter.findall(word)) for word in text.split()]
    letters, other_words = sum(letters_by_word), letters_by_word.count(0)
    if letters < 2 or letters < other_words:
        return False
    words = len(letters_by_word) - other_words
    return len(letters_by_word) == 1 or letters > _LETTERS_OF_A_WORD * words


def warn_unless(accepts: Callable[[str], bool], name: str, fault: str, remedy: str) -> TargetCheck:
    """A check that warns if more than a few targets do not fit the metric `name`."""

    def warn(misfits: Misfits) -> None:
        if misfits.number > _SHARE_TO_MENTION * misfits.total:
            share = f"{misfits.number} of {misfits.total} targets"
            example = misfits.examples[0][:40]
            _logger.warning("`%s`: %s %s, such as %r. %s", name, share, fault, example, remedy)

    return TargetCheck(accepts, warn)


def needs_spaces(name: str, instead: str, scripts: str = UNSPACED) -> TargetCheck:
    return warn_unless(
        lambda target: not is_unspaced(target, scripts),
        name,
        fault="have no spaces between their words",
        remedy=f"It takes a whole phrase as one word. In METRICS, use {instead}.",
    )
