"""Spreadsheets. The table is on the first sheet that has the columns."""

import logging
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import python_calamine
from etils import epath

from t5x_metrics._src.data.files.fields import find_column, matches
from t5x_metrics._src.data.files.format import Format, Layout, Record, Wanted

_logger = logging.getLogger(__name__)
_TOP_ROWS = 50  # The header is among them.


class _Header(NamedTuple):
    sheet: python_calamine.CalamineSheet
    row: int  # 0 if the sheet has none.
    names: list[str]


def _records(path: epath.Path, layout: Layout, wanted: Wanted) -> Iterator[Record]:
    try:
        with path.open("rb") as file:
            book = python_calamine.load_workbook(file)
        sheets = [book.get_sheet_by_name(name) for name in book.sheet_names]
    except python_calamine.CalamineError as error:
        raise ValueError(f"{path} cannot be read as a workbook ({error}). Save it again.") from None
    header = _find_header(path, sheets, layout.columns, wanted.names)
    if header is None:
        return
    try:
        for name in wanted.names:
            find_column(name, header.names, " If the sheet has no header, name them in COLUMNS.")
    except ValueError as error:
        raise ValueError(f"{path}, sheet {header.sheet.name!r}: {error}") from None
    for number, cells in _filled_rows(header.sheet):
        if number < header.row:
            if sum(cell != "" for cell in cells) >= sum(map(bool, header.names)):
                raise ValueError(
                    f"{path}, row {number}: this may be a title or a row, and the header is in "
                    f"row {header.row}. Remove it, or move it below the header."
                )
            _logger.info("%s, row %d: skipped, above the header.", path, number)
        elif number > header.row:
            if len(cells) != len(header.names):
                raise ValueError(
                    f"{path} has {len(cells)} column(s), but COLUMNS names {len(header.names)}."
                )
            yield number, dict(zip(header.names, cells, strict=True))


def _find_header(
    path: epath.Path,
    sheets: list[python_calamine.CalamineSheet],
    columns: Sequence[str] | None,
    wanted: Sequence[str],
) -> _Header | None:
    candidates = [
        _Header(sheet, number, [str(cell) for cell in cells])
        for sheet in sheets
        for _, (number, cells) in zip(range(_TOP_ROWS), _filled_rows(sheet), strict=False)
    ]
    if not candidates:
        return None

    def named(header: _Header) -> int:
        return sum(bool(matches(name, header.names)) for name in columns or wanted)

    best = max(candidates, key=named)
    if columns and named(best) < len(columns):
        best = _Header(candidates[0].sheet, 0, list(columns))
    fitting = [header for header in candidates if not best.row or named(header) == named(best)]
    others = {header.sheet.name for header in fitting} - {best.sheet.name}
    if others:
        _logger.warning(
            "%s: the sheet %r is read, and not %s. To read another, move it to the front.",
            path,
            best.sheet.name,
            sorted(others),
        )
    return best


def _filled_rows(sheet: python_calamine.CalamineSheet) -> Iterator[tuple[int, list[Any]]]:
    if sheet.start is None:  # It is empty.
        return
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if any(str(cell).strip() for cell in cells):
            yield number, [_as_shown(cell) for cell in cells]


def _as_shown(cell: Any) -> Any:
    """A spreadsheet keeps every number as a float, and shows 15 digits of it."""
    if not isinstance(cell, float):
        return cell
    return int(cell) if cell.is_integer() else float(f"{cell:.15g}")


WORKBOOK = Format(_records, unit="row", takes_column_names=True)
