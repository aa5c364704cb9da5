"""Answers a signal at once.

Python runs a handler only between two instructions of the main thread, which may be half a minute
into compiling. But it writes the signal's number to a pipe as it arrives, and a thread reads that.
"""

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator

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
