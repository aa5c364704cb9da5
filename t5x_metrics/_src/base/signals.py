"""What a process does at once when it gets a signal, or its output is closed.

Python runs a handler only between two instructions of the main thread, which may be half a minute
into compiling. But it writes the signal's number to a pipe as it arrives, and a thread reads that.
"""

import contextlib
import errno
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from typing import Any, TextIO

_END = 0  # No signal has this number.


@contextlib.contextmanager
def listening(on_signal: Callable[[int], None]) -> Iterator[None]:
    """Calls `on_signal` on a thread, for each signal that has a handler. The innermost listens."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    reading, writing = os.pipe()
    os.set_blocking(writing, False)

    def listen() -> None:
        while (number := os.read(reading, 1)[0]) != _END:
            on_signal(number)

    thread = threading.Thread(target=listen, name="Signals", daemon=True)
    thread.start()
    previous = signal.set_wakeup_fd(writing, warn_on_full_buffer=False)
    try:
        yield
    finally:
        signal.set_wakeup_fd(previous)
        os.write(writing, bytes([_END]))
        thread.join()
        os.close(reading)
        os.close(writing)


def acknowledge(text: str) -> None:
    """On stderr, because the Ctrl-C that stops `train | tee log` has ended `tee` too."""
    if sys.stderr is not None:
        print(text, file=sys.stderr, flush=True)


class Output:
    """Stands in for a standard stream, and drops what cannot be written.

    Attributes:
      has_lost_reader: whether it is a pipe that was closed, as `head` does.
    """

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self.has_lost_reader = False

    def write(self, text: str) -> int:
        self._attempt(lambda: self._stream.write(text))
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def finish(self) -> None:
        """Leaves nothing in the buffer, for which Python would change the exit status to 120."""
        if not self._attempt(self._stream.flush):
            self._discard_from_now_on()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, action: Callable[[], object]) -> bool:
        try:
            action()
        except OSError as error:
            if isinstance(error, ConnectionError):
                self.has_lost_reader = True
            # A full disk may empty again. A pipe or a terminal does not come back.
            if self.has_lost_reader or error.errno == errno.EIO:
                self._discard_from_now_on()
            return False
        return True

    def _discard_from_now_on(self) -> None:
        with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), self._stream.fileno())


@contextlib.contextmanager
def guarded_outputs() -> Iterator[Callable[[], bool]]:
    """Inside, no `print` fails. Yields a function that says if a stream's reader has gone."""
    with contextlib.ExitStack() as stack:
        if _needs_guard(sys.stdout):
            stack.enter_context(_guarding("stdout"))
        if _needs_guard(sys.stderr):
            stack.enter_context(_guarding("stderr"))
        guarded = [stream for stream in (sys.stdout, sys.stderr) if isinstance(stream, Output)]
        yield lambda: any(stream.has_lost_reader for stream in guarded)


def _needs_guard(stream: object) -> bool:
    return stream is not None and not isinstance(stream, Output)


@contextlib.contextmanager
def _guarding(name: str) -> Iterator[None]:
    stream = getattr(sys, name)
    output = Output(stream)
    setattr(sys, name, output)
    try:
        yield
    finally:
        output.finish()
        if getattr(sys, name) is output:  # Else a library has put its own on top, to stay.
            setattr(sys, name, stream)
