"""The one place that prints: results on stdout, and notes and progress on stderr.

It imports neither JAX nor rich until it prints, so that `--help` is quick.
"""

import contextlib
import functools
import html
import logging
import os
import re
import sys
import time
import warnings
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from t5x_metrics._src.base.watchdog import note_progress

if TYPE_CHECKING:
    import rich.console
    import rich.progress

_CONTROL_CHARACTERS = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]"
)
_SECONDS_OF_SILENCE = 30
_DRAWINGS_PER_SECOND = 4
_last_printed = time.monotonic()
_NOISY_LOGGERS = ("absl", "tensorflow", "huggingface_hub", "jax._src.xla_bridge")


class UpdateProgress(Protocol):
    def __call__(self, done: int, note: str = "") -> None: ...


def in_notebook() -> bool:
    ipython = sys.modules.get("IPython")
    return ipython is not None and hasattr(ipython.get_ipython(), "kernel")


def printable(text: str) -> str:
    """Spells out control characters, which a terminal would obey, and what UTF-8 cannot hold."""
    return _CONTROL_CHARACTERS.sub(lambda found: repr(found[0]).strip("'"), text)


class Grid(NamedTuple):
    """A table of texts."""

    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


Printout: TypeAlias = list[Grid | str]  # Tables, and lines between them.


def format_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    cells = [_cells(row) for row in (columns, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
    return "\n".join(lines)


def as_text(printout: Printout) -> str:
    """What `print_all` gives where there is no terminal."""
    parts = (
        _one_line(part) if isinstance(part, str) else f"\n{format_table(*part)}\n"
        for part in printout
    )
    return "\n".join(parts).strip("\n")


def as_html(printout: Printout) -> str:
    """For a notebook. No text in it is taken for markup, or for mathematics between dollars."""

    def element(tag: str, text: str) -> str:
        return f'<{tag} style="text-align: left">{html.escape(_one_line(text))}</{tag}>'

    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(element(tag, cell) for cell in cells)}</tr>"

    def table(grid: Grid) -> str:
        body = "".join(row("td", cells) for cells in grid.rows)
        return f"<table><thead>{row('th', grid.columns)}</thead><tbody>{body}</tbody></table>"

    parts = (element("div", part) if isinstance(part, str) else table(part) for part in printout)
    return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def print_all(printout: Printout) -> None:
    for part in printout:
        if isinstance(part, str):
            print_line(part)
        else:
            print_table(*part)


def print_line(text: str) -> None:
    """A line of the results."""
    _print(text, _for_results())


def print_note(text: str) -> None:
    """A warning, or a line about the work itself."""
    _print(text, _console(stderr=True))


def print_table(columns: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """Prints a table on a terminal, and aligned plain lines elsewhere."""
    if not _console(stderr=False).is_terminal:
        print_line(f"\n{format_table(columns, rows)}\n")
    elif _is_first_process():
        import rich.box
        from rich.table import Column, Table
        from rich.text import Text

        headers = [Column(Text(name), overflow="fold") for name in _cells(columns)]
        table = Table(*headers, box=rich.box.SIMPLE_HEAD)
        for row in rows:
            table.add_row(*map(Text, _cells(row)))
        _for_results().print(table)


@contextlib.contextmanager
def progress(title: str, total: int | None, start: int = 0) -> Iterator[UpdateProgress]:
    """Yields `update(done, note="")`, which moves a bar, or prints a line now and then."""
    started = time.monotonic()

    def print_now_and_then(done: int, note: str = "") -> None:
        note_progress()
        if time.monotonic() - max(started, _last_printed) > _SECONDS_OF_SILENCE:
            print_note(f"{title}: {done} of {total}" if total else f"{title}: {done}")

    if not (in_notebook() or _console(stderr=True).is_terminal) or not _is_first_process():
        yield print_now_and_then
        return
    bars = _bars()
    display = _cell_output() if in_notebook() else bars
    bar = bars.add_task(
        printable(title), total=total, completed=start, note="", left="left" if total else ""
    )

    def move_bar(done: int, note: str = "") -> None:
        note_progress()
        bars.update(bar, completed=done, note=note)
        if isinstance(display, _CellOutput):  # In a terminal, rich's own thread draws.
            display.draw_if_due()

    display.start()
    try:
        yield move_bar
    finally:
        bars.remove_task(bar)
        if not bars.tasks:
            display.stop()


class _CellOutput:
    """Shows rich's bars in one output of a cell. Its own live display would need ipywidgets."""

    def __init__(self, bars: "rich.progress.Progress") -> None:
        self._bars = bars
        self._handle: Any = None
        self._drawn = 0.0

    def start(self) -> None:
        """Work of unknown length may be over at once, and then gets no output."""
        self._drawn = time.monotonic()
        if any(task.total for task in self._bars.tasks):
            self._draw()

    def draw_if_due(self) -> None:
        if time.monotonic() - self._drawn > 1 / _DRAWINGS_PER_SECOND:
            self._draw()

    def stop(self) -> None:
        if self._handle is not None:
            self._handle.update({"text/plain": "", "text/html": ""}, raw=True)
        self._handle = None

    def _draw(self) -> None:
        from IPython.display import display

        if self._handle is None:
            self._handle = display(self._bars, display_id=True)
        else:
            self._handle.update(self._bars)
        self._drawn = time.monotonic()


@functools.cache
def _cell_output() -> _CellOutput:
    return _CellOutput(_bars())


def _print(text: str, console: "rich.console.Console") -> None:
    global _last_printed
    _last_printed = time.monotonic()
    if _is_first_process():
        console.print(printable(text), soft_wrap=True)


def _for_results() -> "rich.console.Console":
    """Where both streams are the terminal, only the bars' console can print above the bars."""
    return _console(stderr=_share_a_terminal() and bool(_bars().tasks))


def _share_a_terminal() -> bool:
    return _console(stderr=False).is_terminal and _console(stderr=True).is_terminal


def _cells(row: Sequence[str]) -> list[str]:
    return list(map(_one_line, row))


def _one_line(text: str) -> str:
    return printable(text).replace("\n", " ")


def _is_first_process() -> bool:
    if "jax" not in sys.modules:  # Then this process is no part of a distributed job.
        return True
    import jax

    return jax.process_index() == 0


@functools.cache
def _console(*, stderr: bool) -> "rich.console.Console":
    import rich.console

    # Without markup and emoji codes, users' text stays text.
    plain: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
    if in_notebook():  # rich would make each line an output of its own. Jupyter paints stderr red.
        return rich.console.Console(force_jupyter=False, force_terminal=False, **plain)
    return rich.console.Console(stderr=stderr, **plain)


@functools.cache
def _bars() -> "rich.progress.Progress":
    import rich.progress
    from rich.table import Column

    # The bar takes what room is left. In a narrow terminal the note wraps, and no count is cut.
    return rich.progress.Progress(
        rich.progress.TextColumn("{task.description}", markup=False),
        rich.progress.BarColumn(bar_width=None, table_column=Column(ratio=1)),
        rich.progress.MofNCompleteColumn(table_column=Column(no_wrap=True)),
        rich.progress.TextColumn("{task.fields[note]}", markup=False, table_column=Column()),
        rich.progress.TimeRemainingColumn(compact=True, table_column=Column(no_wrap=True)),
        rich.progress.TextColumn("{task.fields[left]}"),
        expand=True,
        console=_console(stderr=True),
        redirect_stdout=_share_a_terminal(),
        transient=True,
        refresh_per_second=_DRAWINGS_PER_SECOND,
        speed_estimate_period=120,
    )


class _Notes(logging.Handler):
    def __init__(self, prints_warnings: bool) -> None:
        super().__init__()
        self._prints_warnings = prints_warnings

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            print_note(record.getMessage())
        elif self._prints_warnings:
            print_note(f"warning: {record.getMessage()}")
        else:
            logging.root.handle(record)


@contextlib.contextmanager
def printing_notes(*, warnings_too: bool = True) -> Iterator[None]:
    """Warnings that are not printed go where they otherwise would."""
    ours = logging.getLogger("t5x_metrics")
    handlers, propagate, level = ours.handlers, ours.propagate, ours.level
    ours.handlers, ours.propagate = [_Notes(warnings_too)], False
    ours.setLevel(logging.INFO)
    try:
        yield
    finally:
        ours.handlers, ours.propagate = handlers, propagate
        ours.setLevel(level)


def notes_unless_configured() -> contextlib.AbstractContextManager[None]:
    """For a call from Python. A program that has chosen what to do with these records keeps it."""
    silence_libraries_in_a_notebook()
    ours = logging.getLogger("t5x_metrics")
    if ours.handlers or ours.level or logging.root.level != logging.WARNING:
        return contextlib.nullcontext()
    return printing_notes(warnings_too=in_notebook())


def silence_libraries() -> None:
    """Call before TensorFlow is imported."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # Else it prints a notice, at any level.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    for name in _NOISY_LOGGERS:
        logging.getLogger(name).addFilter(_is_fatal)


def silence_libraries_in_a_notebook() -> None:
    """Unless its author has asked for logs."""
    if in_notebook() and logging.root.level >= logging.WARNING:
        silence_libraries()
        warnings.filterwarnings("ignore", message="IProgress not found")  # tqdm's, on import.


def _is_fatal(record: logging.LogRecord) -> bool:
    return record.levelno > logging.ERROR
