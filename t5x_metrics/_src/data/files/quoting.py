"""Splits lines into fields, and tells whether a TSV file's quotes are text or a CSV writer's."""

import csv
import logging
import re
from collections.abc import Iterable, Iterator

from etils import epath

from t5x_metrics._src.data.files.lines import ROW_LIMIT, TOO_LONG, Line, fault

_logger = logging.getLogger(__name__)
Record = tuple[int, list[str], list[str]]  # The line that it starts on, its fields, its lines.
_CLOSE = 'Close each quoted field, and double any " inside it.'
_FIELD = r'(?:"(?:[^"]|"")*+"|[^"\t]*+)'
_WRITERS_ROW = re.compile(rf"{_FIELD}(?:\t{_FIELD})*+")

csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT + 1))  # It has no limit per reader.


def raw_records(lines: Iterable[Line]) -> Iterator[Record]:
    return ((number, text.split("\t"), [text]) for number, text in lines)


def quoted_records(
    path: epath.Path, lines: Iterable[Line], separator: str, is_spaced: bool = False
) -> Iterator[Record]:
    start, size = 0, 0
    taken: list[str] = []

    def feed() -> Iterator[str]:
        nonlocal start, size
        for number, text in lines:
            if taken:
                size += 1 + len(text)
            else:
                start, size = number, len(text)
            if size > ROW_LIMIT:
                raise fault(path, start, f"{TOO_LONG} Shorten it, or close its open quote.")
            taken.append(text)
            yield text + "\n"

    try:
        for fields in csv.reader(
            feed(), delimiter=separator, skipinitialspace=is_spaced, strict=True
        ):
            yield start, fields, taken
            taken = []
    except csv.Error as error:
        if "new-line" in str(error):
            raise fault(path, start, "a field has a carriage return. Quote or remove it.") from None
        raise fault(path, start, f"{error}. {_CLOSE}") from None


def are_whole_rows(lines: list[str], separator: str, width: int) -> bool:
    """Whether each line would be a row, were its quotes text."""
    return all(line.count(separator) + 1 == width for line in lines if line.strip())


def tsv_is_quoted(path: epath.Path, lines: Iterable[Line], width: int) -> bool:
    """Takes quotes as text, as GLUE does, unless a CSV writer evidently put them there."""
    first = doubled = 0  # The first lines with a quoted field, and with `""` inside one.
    in_every_row, stray = True, False
    try:
        for number, fields, texts in quoted_records(path, lines, "\t"):
            text = "\n".join(texts)
            if '"' not in text:
                in_every_row = in_every_row and not text.strip()
                continue
            fits_raw = are_whole_rows(texts, "\t", width)
            stray = not _WRITERS_ROW.fullmatch(text) or (fits_raw and len(fields) != width)
            if stray:
                break
            if not fits_raw and len(fields) == width:  # A field holds a tab or a line break.
                return True
            first = first or number
            if not doubled and '"' in "".join(fields):
                doubled = number
            in_every_row = in_every_row and len(texts) == 1
    except ValueError:  # Reading it raw meets again any fault that is not of the quotes.
        stray = True
    if first and not stray and (doubled or in_every_row):
        return True
    doubtful = doubled if stray else first
    if doubtful:
        _logger.warning(
            "%s, line %d: quotes enclose a field, but the file does not show that a CSV writer "
            "put them there, so they are kept as text. To have them removed, name the file .csv.",
            path,
            doubtful,
        )
    return False
