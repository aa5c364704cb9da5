"""Spreadsheets. The table is on the one sheet that has the columns, or that RECORDS names."""

import functools
import logging
import posixpath
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any, NamedTuple
from xml.parsers import expat

import python_calamine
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
)

_logger = logging.getLogger(__name__)
_TOP_ROWS = 50  # The header is among them.
_MOST_CELLS = 50_000_000  # calamine takes 32 bytes for each, filled or not.
_UNSAVED = (
    "has a formula with no saved value. Open the workbook in a spreadsheet program, and save it."
)
Cell = tuple[int, int]  # Its row from 1, and its column from 0.


class _HeaderRow(NamedTuple):
    sheet: python_calamine.CalamineSheet
    row: int  # 0 if the sheet has none.
    names: list[str]


def _records(path: epath.Path, options: FileOptions, wanted: Wanted) -> Iterator[Record]:
    try:
        with path.open("rb") as file:
            faults = _faulty_cells(path, file)
            file.seek(0)
            book = python_calamine.load_workbook(file)
        sheets = [_sheet(book, name) for name in _sheet_names(path, book, options.records)]
    except (python_calamine.CalamineError, zipfile.BadZipFile, zlib.error, expat.error) as error:
        raise ValueError(f"{path} cannot be read as a workbook ({error}). Save it again.") from None
    header = _find_header(path, sheets, options.columns, wanted.names)
    if header is None:
        return
    try:
        advice = " If the sheet has no header, name them in COLUMNS."
        used = [find_column(name, header.names, advice) for name in wanted.names]
    except ValueError as error:
        raise ValueError(f"{path}, sheet {header.sheet.name!r}: {error}") from None
    names = dict(enumerate(header.names, _first_column(header.sheet)))
    for (number, column), cause in faults.get(header.sheet.name, {}).items():
        if number > header.row and names.get(column) in used:
            raise ValueError(f"{path}, row {number}: the column {names[column]!r} {cause}")
    bare_names = sorted(map(bare, header.names))
    for number, cells in _filled_rows(header.sheet, below=header.row):
        if number < header.row:
            if sum(cell != "" for cell in cells) >= sum(map(bool, header.names)):
                raise ValueError(
                    f"{path}, row {number}: this may be a title or a row, and the header is in "
                    f"row {header.row}. Remove it, or move it below the header."
                )
            if not wanted.is_quiet:
                _logger.info("%s, row %d: skipped, above the header.", path, number)
        elif number > header.row:
            if len(cells) != len(header.names):
                raise ValueError(
                    f"{path} has {len(cells)} column(s), but COLUMNS names {len(header.names)}."
                )
            if is_header([str(cell) for cell in cells], bare_names):
                raise ValueError(f"{path}, row {number}: this row repeats the header. Remove it.")
            yield number, dict(zip(header.names, cells, strict=True))


def _sheet(book: python_calamine.CalamineWorkbook, name: str) -> python_calamine.CalamineSheet:
    try:
        return book.get_sheet_by_name(name, load_merged_cells=True)
    except python_calamine.MergedCellsNotSupported:  # Of an .ods file.
        return book.get_sheet_by_name(name, load_merged_cells=False)


def _merged_ranges(sheet: python_calamine.CalamineSheet) -> Sequence[Any]:
    try:
        return sheet.merged_cell_ranges
    except python_calamine.MergedCellsNotSupported:
        return ()


def _sheet_names(
    path: epath.Path, book: python_calamine.CalamineWorkbook, chosen: str | None
) -> list[str]:
    if not chosen:
        visible = python_calamine.SheetVisibleEnum.Visible
        return [sheet.name for sheet in book.sheets_metadata if sheet.visible == visible]
    if chosen not in book.sheet_names:
        raise ValueError(f"RECORDS is {chosen!r}, but the sheets of {path} are {book.sheet_names}.")
    return [chosen]


def _find_header(
    path: epath.Path,
    sheets: list[python_calamine.CalamineSheet],
    columns: Sequence[str] | None,
    wanted: Sequence[str],
) -> _HeaderRow | None:
    candidates = [
        _HeaderRow(sheet, number, [str(cell) for cell in cells])
        for sheet in sheets
        for _, (number, cells) in zip(range(_TOP_ROWS), _filled_rows(sheet), strict=False)
    ]
    if not candidates:
        return None

    def named(header: _HeaderRow) -> int:
        return sum(bool(matches(name, header.names)) for name in columns or wanted)

    best = max(candidates, key=named)
    fitting = [header for header in candidates if named(header) == len(columns or wanted)]
    if columns and not fitting:
        fitting = [header for header in candidates if len(header.names) == len(columns)]
        first = (fitting or candidates)[0]
        if named(first):
            raise ValueError(f"{path}, row {first.row}: {PART_OF_A_HEADER}")
        best = _HeaderRow(first.sheet, 0, list(columns))
    names = list(dict.fromkeys(header.sheet.name for header in fitting))
    if len(names) > 1:
        raise ValueError(
            f"{path}: each of the sheets {names} has the columns. Set RECORDS to the name of one."
        )
    return best


def _first_column(sheet: python_calamine.CalamineSheet) -> int:
    return sheet.start[1] if sheet.start else 0


def _filled_rows(
    sheet: python_calamine.CalamineSheet, below: int | None = None
) -> Iterator[tuple[int, list[Any]]]:
    """Below the row `below`, a merged cell gives its value to each row that it spans."""
    if sheet.start is None:  # It is empty.
        return
    last_rows = {
        (top + 1, left - _first_column(sheet)): bottom + 1
        for (top, left), (bottom, _) in _merged_ranges(sheet)
        if below is not None and top >= below
    }
    merged: dict[int, tuple[int, Any]] = {}  # By column: its last row, and its value.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if not any(str(cell).strip() for cell in cells):
            continue
        for column, cell in enumerate(cells if last_rows else ()):
            if (number, column) in last_rows:
                merged[column] = last_rows[number, column], cell
            elif column in merged and number <= merged[column][0]:
                cells[column] = merged[column][1]
        yield number, [_as_shown(cell) for cell in cells]


def _as_shown(cell: Any) -> Any:
    """A spreadsheet keeps every number as a float, and shows 15 digits of it."""
    if not isinstance(cell, float):
        return cell
    return int(cell) if cell.is_integer() else float(f"{cell:.15g}")


def _faulty_cells(path: epath.Path, file: IO[bytes]) -> dict[str, dict[Cell, str]]:
    """By sheet, the cells of an .xlsx file that have no value, which calamine reads as empty.

    It also refuses a zipped workbook that is past a limit, before calamine loads it whole.
    """
    if file.read(2) != b"PK":  # `is_zipfile` also takes an .xls file for one, by its theme.
        return {}
    with zipfile.ZipFile(file) as archive:

        def scan(part: str, are_computed: bool = True) -> _Scan:
            found = _Scan(path, are_computed)
            if part in archive.namelist():
                with archive.open(part) as stream:
                    found.read(stream)
            return found

        scan("content.xml")  # Of an .ods file.
        scan("xl/sharedStrings.xml")
        book = scan("xl/workbook.xml").elements
        links = scan("xl/_rels/workbook.xml.rels").elements["Relationship"]
        parts = {link.get("Id"): posixpath.join("/xl", link.get("Target", "")) for link in links}
        # A program that writes formulas and cannot compute them asks for this.
        are_computed = not any(
            each.get("fullCalcOnLoad") in ("1", "true") for each in book["calcPr"]
        )
        return {
            sheet.get("name", ""): scan(parts.get(sheet.get("id"), "")[1:], are_computed).faults
            for sheet in book["sheet"]
        }


class _Scan:
    """Streams one XML part of a workbook."""

    def __init__(self, path: epath.Path, are_computed: bool) -> None:
        self.faults: dict[Cell, str] = {}
        self.elements: dict[str, list[dict[str, str]]] = {
            name: [] for name in ("sheet", "calcPr", "Relationship")
        }
        self._path, self._are_computed = path, are_computed
        self._row = self._width = self._size = 0
        self._column = -1
        self._type = self._tag = ""
        self._has_formula = False
        self._value: str | None = None

    def read(self, stream: IO[bytes]) -> None:
        parser = expat.ParserCreate()
        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = self._start, self._end
        parser.CharacterDataHandler = self._text
        parser.ParseFile(stream)

    def _start(self, name: str, attributes: dict[str, str]) -> None:
        self._tag = tag = name.rpartition(":")[2]
        if tag == "c":
            letters = attributes.get("r", "").rstrip("0123456789")
            self._column = _column_number(letters) if letters else self._column + 1
            self._type, self._has_formula, self._value = attributes.get("t", ""), False, None
        elif tag in ("v", "is"):
            self._value = ""
        elif tag == "f":
            self._has_formula = True
        elif tag == "row":
            self._row, self._column = int(attributes.get("r", self._row + 1)), -1
        elif tag in self.elements:
            self.elements[tag].append({k.rpartition(":")[2]: v for k, v in attributes.items()})
        if tag in ("c", "si", "table-cell"):
            self._size = 0

    def _text(self, text: str) -> None:
        if self._tag == "v":
            self._value = f"{self._value or ''}{text}"
        if self._tag in ("v", "t", "p", "span"):
            self._size += len(text)
        if self._size > ROW_LIMIT:
            row = f", row {self._row}" if self._row else ""
            raise ValueError(f"{self._path}{row}: {TOO_LONG} Shorten its longest cell.")

    def _end(self, name: str) -> None:
        self._tag = ""
        if name.rpartition(":")[2] != "c" or (self._value is None and not self._has_formula):
            return
        self._width = max(self._width, self._column + 1)
        if self._row * self._width > _MOST_CELLS:
            raise ValueError(
                f"{self._path}, row {self._row}: the sheet spans more than the limit of "
                f"{_MOST_CELLS:,} cells. Delete any cell far from the table, or save it as CSV."
            )
        is_empty_text = self._type == "str" and self._value == ""  # As `=IF(A1, B1, "")` gives.
        is_placeholder = self._value == "0" and not self._are_computed  # XlsxWriter's.
        if self._type == "e":
            self.faults[self._row, self._column] = f"has the error {self._value}. Mend that cell."
        elif self._has_formula and (is_placeholder or not (self._value or is_empty_text)):
            self.faults[self._row, self._column] = _UNSAVED


@functools.cache
def _column_number(letters: str) -> int:
    """From 0, of letters such as `AB`."""
    return functools.reduce(lambda number, c: 26 * number + ord(c) - ord("A") + 1, letters, 0) - 1


WORKBOOK = Format(_records, unit="row", takes_column_names=True)
