"""Progress bars in a Jupyter cell. They need no widgets, and leave nothing behind."""

import contextlib
import dataclasses
import datetime
import html
import time
from collections.abc import Callable, Iterator
from typing import Any

from t5x_metrics._src.base.watchdog import note_progress

_SECONDS_BETWEEN_DRAWINGS = 0.25


@dataclasses.dataclass
class _Bar:
    title: str
    total: int | None
    done: int
    note: str = ""
    first_move: tuple[float, int] | None = None  # The time before it is mostly compilation.

    def text(self) -> str:
        count = f"{self.done}/{self.total}" if self.total else str(self.done)
        return "  ".join(filter(None, [self.title, count, self.note, self._time_left()]))

    def as_html(self) -> str:
        value = f' value="{self.done}" max="{self.total}"' if self.total else ""
        text = f'<code style="white-space: pre-wrap">{html.escape(self.text())}</code>'
        return f"<div><progress{value}></progress> {text}</div>"

    def _time_left(self) -> str:
        if not self.total or self.first_move is None:
            return ""
        since, done_then = self.first_move
        if not done_then < self.done <= self.total:
            return ""
        seconds = (time.monotonic() - since) * (self.total - self.done) / (self.done - done_then)
        return f"{datetime.timedelta(seconds=round(seconds))} left"


class NotebookBars:
    """Bars that are open together share one output, which is updated in place."""

    def __init__(self) -> None:
        self._bars: list[_Bar] = []
        self._output: Any = None
        self._drawn = 0.0

    @contextlib.contextmanager
    def showing(self, title: str, total: int | None, start: int) -> Iterator[Callable[..., None]]:
        """Work that is over at once gets no bar."""
        bar = _Bar(title, total, start)

        def update(done: int, note: str = "") -> None:
            note_progress()
            if bar.first_move is None and done > start:
                bar.first_move = time.monotonic(), done
            bar.done, bar.note = done, note
            if time.monotonic() - self._drawn > _SECONDS_BETWEEN_DRAWINGS:
                self._draw()

        if not self._bars:
            self._output, self._drawn = None, time.monotonic()
        self._bars.append(bar)
        try:
            yield update
        finally:
            self._bars.remove(bar)
            if self._output is not None:
                self._draw()

    def _draw(self) -> None:
        from IPython.display import display

        content = {
            "text/plain": "\n".join(bar.text() for bar in self._bars),
            "text/html": "".join(bar.as_html() for bar in self._bars),
        }
        if self._output is None:
            self._output = display(content, raw=True, display_id=True)
        else:
            self._output.update(content, raw=True)
        self._drawn = time.monotonic()
