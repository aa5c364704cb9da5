"""Reads CSV and TSV files: finds the header and the separator, and checks each row's width."""

import collections
import csv
import functools
import itertools
import logging
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from etils import epath

from t5x_metrics._src.data.files import quoting
from t5x_metrics._src.data.files.fields import (
    PART_OF_A_HEADER,
    bare,
    find_column,
    is_header,
    matches,
)
from t5x_metrics._src.data.files.format import Format, Layout, Record, Wanted, fault
from t5x_metrics._src.data.files.lines import Line, read_lines

_logger = logging.getLogger(__name__)
_TOP_LINES = 50  # That are not blank. The header is among them.
_NO_HEADER = " If the file has no header, name its columns in COLUMNS."


class _Header(NamedTuple):
    line: int  # 0 if the file has none.
    names: list[str]
    separator: str


def _rows(path: epath.Path, layout: Layout, wanted: Wanted, *, is_tsv: bool) -> Iterator[Record]:
    lines = functools.partial(read_lines, path, layout.encoding, is_table=True)
    filled = (line for line in lines() if line[1].strip())
    top = list(itertools.islice(filled, _TOP_LINES))
    if not top:
        return
    separators = "\t,;|" if is_tsv else ",;\t|"
    header = _find_header(path, top, separators, wanted.names, layout.columns)
    names, width = header.names, len(header.names)
    try:
        advice = _NO_HEADER if header.line else ""
        for name in wanted.names:
            find_column(name, names, advice)
    except ValueError as error:
        raise fault(path, header.line or top[0][0], str(error)) from None
    _check_title(path, [line for line in top if line[0] < header.line], header, wanted.is_quiet)

    bare_names = sorted(map(bare, names))
    blank, joins = 0, quoting.Joins(path, header.separator)
    header_text = dict(top).get(header.line, "")
    for line, fields, texts in _records(path, lines, header, is_tsv, header_text):
        if line == header.line:
            continue
        if not "".join(fields).strip():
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


def _records(
    path: epath.Path,
    all_lines: Callable[[], Iterator[Line]],
    header: _Header,
    is_tsv: bool,
    header_text: str,
) -> Iterator[quoting.Record]:
    def lines() -> Iterator[Line]:
        return (line for line in all_lines() if line[0] >= header.line)

    may_be_raw = is_tsv and header.separator == "\t" and not header_text.startswith('"')
    if may_be_raw and not quoting.tsv_is_quoted(path, lines(), len(header.names)):
        return quoting.raw_records(lines())
    # As in `"text", "label"`, where the quotes after a space would else be kept as text.
    has_separators = header.line > 0 and len(header.names) > 1
    is_spaced = has_separators and all(name.startswith(" ") for name in header.names[1:])
    return quoting.quoted_records(path, lines(), header.separator, is_spaced)


def _find_header(
    path: epath.Path,
    top: list[Line],
    separators: str,
    wanted: Sequence[str],
    columns: Sequence[str] | None,
) -> _Header:
    """The header is the first line that names the columns, under whichever separator."""
    candidates = [
        _Header(line, _first_fields(top[index:], separator), separator)
        for index, (line, _) in enumerate(top)
        for separator in separators
    ]

    def named(header: _Header) -> int:
        return sum(bool(matches(name, header.names)) for name in columns or wanted)

    best = max(candidates, key=lambda h: (named(h), -h.line, len(h.names)))
    if not columns or named(best) == len(columns):
        return best
    if any(named(header) for header in candidates if header.line == top[0][0]):
        raise fault(path, top[0][0], PART_OF_A_HEADER)
    return _Header(0, list(columns), _fitting_separator(path, candidates, len(columns)))


def _fitting_separator(path: epath.Path, rows: list[_Header], width: int) -> str:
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


def _check_title(path: epath.Path, above: list[Line], header: _Header, is_quiet: bool) -> None:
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


CSV = Format(functools.partial(_rows, is_tsv=False), takes_column_names=True)
TSV = Format(functools.partial(_rows, is_tsv=True), takes_column_names=True)
