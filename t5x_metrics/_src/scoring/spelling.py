"""One label in several spellings, as the tools that write files give them.

Only what such a tool does to a value is undone. So the versions 1.1 and 1.10 stay two labels, as
do the codes 007 and 7, and `us` and `US`.
"""

import collections
import decimal
import re
import unicodedata
from collections.abc import Mapping

_BOOLEANS = {
    spell(word): word for word in ("true", "false") for spell in (str, str.title, str.upper)
}
# pandas writes 1 as 1.0 in a column that has a gap, and NumPy as 1.000000000000000000e+00.
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.0+)?|-?[0-9](?:\.[0-9]+)?[eE]\+[0-9]{2}")
# As East Asian keyboards type ASCII.
_FULL_WIDTH = {code: code - 0xFEE0 for code in range(0xFF01, 0xFF5F)}


def composed(text: str) -> str:
    """With `é` as one character, where macOS may have two."""
    return unicodedata.normalize("NFC", text)


def squeeze(text: str) -> str:
    """Takes any run of white space as one space, and composes accents: tokenisers keep neither."""
    return " ".join(composed(text).split())


def plain_value(text: str) -> str | None:
    """The plain spelling of a whole number or a boolean, and None of any other text.

    >>> [plain_value(text) for text in ("1.0", "2.50e+01", "TRUE", "1.10", "007")]
    ['1', '25', 'true', None, None]
    """
    text = _narrow(text)
    if not _NUMBER.fullmatch(text):
        return _BOOLEANS.get(text)
    whole, _, fraction = format(decimal.Decimal(text), "f").partition(".")
    if fraction.strip("0"):
        return None
    return "0" if whole == "-0" else whole


def label_key(text: str) -> str:
    """The same for all spellings of a label."""
    text = squeeze(text)
    return plain_value(text) or _narrow(text)


def usual_spellings(counts: Mapping[str, int]) -> dict[str, str]:
    """From each spelling in a column, given with its count, to the one that stands for it.

    That is the plain spelling if the column has it, and else the commonest.

    >>> usual_spellings({"1.0": 5, "1": 1, "2.0": 1, "TRUE": 1, " True": 2})
    {'1.0': '1', '1': '1', '2.0': '2.0', 'TRUE': 'True', ' True': 'True'}
    """
    labels: dict[str, collections.Counter[str]] = collections.defaultdict(collections.Counter)
    for text, count in counts.items():
        labels[label_key(text)][squeeze(text)] += count

    def usual(text: str) -> str:
        key = label_key(text)
        spellings = labels[key]
        if key not in _BOOLEANS:
            # No tool writes both 250.0 and 250.00, but a list of codes may have both.
            if plain_value(key) and sum(each.startswith(f"{key}.") for each in spellings) > 1:
                return squeeze(text)
            if key in spellings:
                return key
        return min(spellings, key=lambda spelling: (-spellings[spelling], spelling))

    return {text: usual(text) for text in counts}


def _narrow(text: str) -> str:
    return text if text.isascii() else text.translate(_FULL_WIDTH)
