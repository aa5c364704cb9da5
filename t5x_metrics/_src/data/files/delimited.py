"""CSV and TSV files, split by Python's `csv` and checked row by row.

The dialect is not sniffed, since a sniffer's wrong guess is a wrong result. The separator is the
one under which a line names the wanted columns, and a file that reads well in two ways is refused.
"""

import collections
import csv
import functools
import itertools
import logging
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from etils import epath

from t5x_metrics._src.data.files.fields import (
    PART_OF_A_HEADER,
    bare,
    find_column,
    is_header,
    matches,
)
from t5x_metrics._src.data.files.format import (
    ROW_LIMIT,
    TOO_LONG,
    FileOptions,
    Format,
    Record,
    Wanted,
    fault,
)
from t5x_metrics._src.data.files.lines import Line, read_lines

_logger = logging.getLogger(__name__)
Fields = tuple[int, list[str], list[str]]  # The line that it starts on, its fields, its lines.
_CLOSE = 'Close each quoted field, and double any " inside it.'
_ROWS_REMEMBERED = 1000
_LONGEST_LABEL = 80
_PROSES_MARK = re.compile(r"[,;|](?=\s)|(?<=\d),(?=\d{3}\b)")  # As in `Hello,` and `1,000`.
_FIELD = r'(?:"(?:[^"]|"")*+"|[^"\t]*+)'
_WRITERS_ROW = re.compile(rf"{_FIELD}(?:\t{_FIELD})*+")
csv.field_size_limit(max(csv.field_size_limit(), ROW_LIMIT + 1))  # It has no limit per reader.
_TOP_LINES = 50  # That are not blank. The header is among them.
_NO_HEADER = " If the file has no header, name its columns in COLUMNS."


class _HeaderLine(NamedTuple):
    line: int  # 0 if the file has none.
    names: list[str]
    separator: str


def _rows(
    path: epath.Path, options: FileOptions, wanted: Wanted, *, is_tsv: bool
) -> Iterator[Record]:
    lines = functools.partial(read_lines, path, options.encoding, is_table=True)
    filled = (line for line in lines() if line[1].strip())
    top = list(itertools.islice(filled, _TOP_LINES))
    if not top:
        return
    separators = "\t,;|" if is_tsv else ",;\t|"
    header = _find_header(path, top, separators, wanted.names, options.columns)
    names, width = header.names, len(header.names)
    try:
        advice = _NO_HEADER if header.line else ""
        for name in wanted.names:
            find_column(name, names, advice)
    except ValueError as error:
        raise fault(path, header.line or top[0][0], str(error)) from None
    _check_title(path, [line for line in top if line[0] < header.line], header, wanted.is_quiet)

    bare_names = sorted(map(bare, names))
    blank, joins = 0, _Joins(path, header.separator)
    header_text = dict(top).get(header.line, "")
    for line, fields, texts in _records(path, lines, header, is_tsv, header_text):
        if line == header.line:
            continue
        if not any(map(str.strip, fields)):
            blank += 1
            continue
        if len(fields) != width:
            source = f"the header on line {header.line}" if header.line else "COLUMNS"
            raise fault(
                path,
                line,
                f"{len(fields)} field(s), but {source} has {width}. Give the row every field, "
                "and quote any that holds the separator or a line break.",
            )
        if is_header(fields, bare_names):
            raise fault(
                path,
                line,
                "this row repeats the header, as where files are joined. A glob such as "
                f"'part-*{path.suffix}' reads each file by its own header.",
            )
        joins.add(line, fields, texts)
        yield line, dict(zip(names, fields, strict=True))
    joins.finish()
    if blank and not wanted.is_quiet:
        _logger.info("Skipped %d blank row(s) of %s.", blank, path)


def _find_header(
    path: epath.Path,
    top: list[Line],
    separators: str,
    wanted: Sequence[str],
    columns: Sequence[str] | None,
) -> _HeaderLine:
    """The header is the first line that names the columns, under whichever separator."""
    candidates = [
        _HeaderLine(line, _first_fields(top[index:], separator), separator)
        for index, (line, _) in enumerate(top)
        for separator in separators
    ]

    def named(header: _HeaderLine) -> int:
        return sum(bool(matches(name, header.names)) for name in columns or wanted)

    best = max(candidates, key=lambda h: (named(h), -h.line, len(h.names)))
    if not columns or named(best) == len(columns):
        return best
    if any(named(header) for header in candidates if header.line == top[0][0]):
        raise fault(path, top[0][0], PART_OF_A_HEADER)
    return _HeaderLine(0, list(columns), _fitting_separator(path, candidates, len(columns)))


def _fitting_separator(path: epath.Path, rows: list[_HeaderLine], width: int) -> str:
    """The separator that gives the most rows their width. The first row has the format's own."""
    own = rows[0].separator
    fits = collections.Counter(row.separator for row in rows if len(row.names) == width)
    best = [separator for separator, count in fits.items() if count == max(fits.values())]
    if width == 1 or not best or (own == "\t" and own in best):
        return own
    if len(best) > 1:
        cause = f"any of {best} may separate the fields. Add a header, and unset COLUMNS."
        raise fault(path, rows[0].line, cause)
    return best[0]


def _first_fields(lines: list[Line], separator: str) -> list[str]:
    try:
        return next(csv.reader((text + "\n" for _, text in lines), delimiter=separator))
    except csv.Error:
        return lines[0][1].split(separator)


def _check_title(path: epath.Path, above: list[Line], header: _HeaderLine, is_quiet: bool) -> None:
    """A title is narrower than the table. Anything else above the header may be data."""

    def filled(fields: list[str]) -> int:
        return sum(bool(field.strip()) for field in fields)

    for line in above:
        if filled(_first_fields([line], header.separator)) >= filled(header.names):
            raise fault(
                path,
                line[0],
                f"this may be a title or a row, and the header is on line {header.line}. "
                "Remove it, or move it below the header.",
            )
        if not is_quiet:
            _logger.info("%s, line %d: skipped %r, above the header.", path, line[0], line[1][:60])


def _records(
    path: epath.Path,
    all_lines: Callable[[], Iterator[Line]],
    header: _HeaderLine,
    is_tsv: bool,
    header_text: str,
) -> Iterator[Fields]:
    def lines() -> Iterator[Line]:
        return itertools.islice(all_lines(), max(0, header.line - 1), None)

    rest = lines()
    if is_tsv and header.separator == "\t" and not header_text.startswith('"'):
        # Up to the first quote both ways read alike, so only a quote costs a second pass.
        is_raw = False
        for number, text in rest:
            if not is_raw and '"' in text:
                if _tsv_is_quoted(path, lines(), len(header.names)):
                    rest = itertools.chain([(number, text)], rest)
                    break
                is_raw = True
            yield number, text.split("\t"), [text]
    # As in `"text", "label"`, where the quotes after a space would else be kept as text.
    has_separators = header.line > 0 and len(header.names) > 1
    is_spaced = has_separators and all(name.startswith(" ") for name in header.names[1:])
    yield from _quoted_records(path, rest, header.separator, is_spaced)


def _quoted_records(
    path: epath.Path, lines: Iterable[Line], separator: str, is_spaced: bool = False
) -> Iterator[Fields]:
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


def _tsv_is_quoted(path: epath.Path, lines: Iterable[Line], width: int) -> bool:
    """Takes quotes as text, as GLUE does, if any is where no CSV writer would put it."""
    first = 0  # The first line with a quoted field.
    in_every_row, is_doubled, joins_rows = True, False, False
    try:
        for number, fields, texts in _quoted_records(path, lines, "\t"):
            text = "\n".join(texts)
            if '"' not in text:
                in_every_row = in_every_row and not text.strip()
                continue
            fits_raw = _are_whole_rows(texts, "\t", width)
            if not _WRITERS_ROW.fullmatch(text) or (fits_raw and len(fields) != width):
                return False
            if not fits_raw and len(fields) == width:  # A field holds a tab or a line break.
                return True
            first = first or number
            is_doubled = is_doubled or '"' in "".join(fields)
            in_every_row = in_every_row and len(texts) == 1
            joins_rows = joins_rows or (len(texts) > 1 and width > 1)
    except ValueError:  # Reading it raw meets again any fault that is not of the quotes.
        return False
    if first and (is_doubled or in_every_row):
        return True
    if first and not joins_rows:
        cause = (
            "quotes enclose a field, and the file does not show whether they are part of its text. "
            'If they are not, name the file .csv. If they are, write them three times: """a""".'
        )
        raise fault(path, first, cause)
    return False


def _are_whole_rows(lines: list[str], separator: str, width: int) -> bool:
    """Whether each line would be a row, were its quotes text."""
    return all(line.count(separator) + 1 == width for line in lines if line.strip())


class _Joins:
    """Refuses a row that two stray quotes have made of several lines.

    Its first and last line would be whole rows. So may those of a true text with a comma, so it
    takes one more sign: the quotes hide a value that its column has in other rows, or else they
    hide a separator that is not prose's, in a file with no text that surely has several lines.
    """

    def __init__(self, path: epath.Path, separator: str) -> None:
        self._path, self._separator = path, separator
        self._count = 0
        self._values: set[tuple[int, str]] = set()  # With their columns, in the first rows.
        self._previous: list[str] = []
        self._doubtful: list[Fields] = []
        self._has_long_texts = False

    def add(self, line: int, fields: list[str], texts: list[str]) -> None:
        if len(texts) > 1 and self._may_be_rows(fields, texts):
            record = line, fields, texts
            if self._hides_a_value(record, self._previous):
                raise self._fault(record)
            if len(self._doubtful) < _ROWS_REMEMBERED:
                self._doubtful.append((line, [], texts))
            return
        self._has_long_texts = self._has_long_texts or len(texts) > 1
        self._count, self._previous = self._count + 1, fields
        if self._count <= _ROWS_REMEMBERED:
            self._values |= _short_values(fields)

    def finish(self) -> None:
        for record in self._doubtful:
            hidden = "\n".join(record[2]).split('"')[1]
            if self._separator != "\t":
                hidden = _PROSES_MARK.sub("", hidden)
            is_unlike_prose = self._separator in hidden and not self._has_long_texts
            if is_unlike_prose or self._hides_a_value(record, []):
                raise self._fault(record)

    def _may_be_rows(self, fields: list[str], texts: list[str]) -> bool:
        has_two_quotes = sum(text.count('"') for text in texts) == 2
        ends = [texts[0], texts[-1]]
        return has_two_quotes and _are_whole_rows(ends, self._separator, len(fields))

    def _hides_a_value(self, record: Fields, neighbour: list[str]) -> bool:
        _, fields, texts = record
        first, last = texts[0].split(self._separator), texts[-1].split(self._separator)
        quoted = next(column for column, field in enumerate(first) if '"' in field)
        hidden = _short_values([*last[:quoted], "", *first[quoted + 1 :]])
        return bool(
            hidden & self._values or hidden & (_short_values(neighbour) | _short_values(fields))
        )

    def _fault(self, record: Fields) -> ValueError:
        line, _, texts = record
        cause = (
            f"quotes make one row of {len(texts)} lines that look like rows. If the quotes are "
            "text, double them and quote their fields. If it is one row, quote all its fields."
        )
        return fault(self._path, line, cause)


def _short_values(fields: list[str]) -> set[tuple[int, str]]:
    values = enumerate(field.strip() for field in fields)
    return {(column, value) for column, value in values if 0 < len(value) <= _LONGEST_LABEL}


CSV = Format(functools.partial(_rows, is_tsv=False), takes_column_names=True)
TSV = Format(functools.partial(_rows, is_tsv=True), takes_column_names=True)
