"""Refuses targets that a metric cannot split into words, as in a script without spaces."""

import functools
from collections.abc import Callable

import regex

from t5x_metrics._src.scoring.text_metric import Misfits, TargetCheck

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
