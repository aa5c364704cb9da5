"""The one place that prints: lines, tables and progress bars."""

import contextlib
import re
import time
from collections.abc import Callable, Iterator, Sequence

import jax
import rich.box
import rich.console
import rich.progress
import rich.table
import rich.text

# Without markup and emoji codes, users' text stays text.
_console = rich.console.Console(markup=False, emoji=False, highlight=False)
_bars = rich.progress.Progress(
    rich.progress.TextColumn("{task.description}", markup=False),
    rich.progress.BarColumn(bar_width=None),
    rich.progress.MofNCompleteColumn(),
    rich.progress.TextColumn("{task.fields[note]}", markup=False),
    rich.progress.TimeRemainingColumn(compact=True),
    rich.progress.TextColumn("{task.fields[left]}"),
    console=_console,
    transient=True,
    refresh_per_second=4,
    speed_estimate_period=120,
)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_SECONDS_OF_SILENCE = 30
_last_printed = time.monotonic()


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey."""
    return _CONTROL_CHARACTERS.sub(lambda found: repr(found[0])[1:-1], text)


def format_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = _cells([columns, *rows])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _cells(rows: Sequence[Sequence[str]]) -> list[list[str]]:
    return [[printable(cell).replace("\n", " ") for cell in row] for row in rows]


def print_line(text: str) -> None:
    global _last_printed
    _last_printed = time.monotonic()
    if jax.process_index() == 0:
        _console.print(printable(text), soft_wrap=True)


def print_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints a table on a terminal, and aligned plain lines elsewhere."""
    if not _console.is_terminal:
        print_line(f"\n{format_table(columns, rows)}\n")
    elif jax.process_index() == 0:
        cells = _cells([columns, *rows])
        headers = [rich.table.Column(rich.text.Text(name), overflow="fold") for name in cells[0]]
        table = rich.table.Table(*headers, box=rich.box.SIMPLE_HEAD)
        for row in cells[1:]:
            table.add_row(*map(rich.text.Text, row))
        _console.print(table)


@contextlib.contextmanager
def progress(title: str, total: int | None, start: int = 0) -> Iterator[Callable[..., None]]:
    """Yields `update(done, note="")`, which moves a bar, or prints a line now and then."""
    started = time.monotonic()

    def print_now_and_then(done: int, note: str = "") -> None:
        if time.monotonic() - max(started, _last_printed) > _SECONDS_OF_SILENCE:
            print_line(f"{title}: {done}" + (f" of {total}" if total else ""))

    if not _console.is_terminal or jax.process_index() != 0:
        yield print_now_and_then
        return
    bar = _bars.add_task(
        printable(title), total=total, completed=start, note="", left="left" if total else ""
    )
    _bars.start()
    try:
        yield lambda done, note="": _bars.update(bar, completed=done, note=note)
    finally:
        _bars.remove_task(bar)
        if not _bars.tasks:
            _bars.stop()
