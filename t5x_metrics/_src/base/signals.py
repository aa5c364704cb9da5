"""Turns a signal or a closed output into a stop at a point that all processes agree on.

Python runs a handler only between two instructions of the main thread, which may be half a minute
into compiling. But it writes the signal's number to a pipe as it arrives, and a thread reads that.
The command listens before it has loaded JAX, so this module imports that late.
"""

import contextlib
import errno
import itertools
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, Self, TextIO

_END = 0  # No signal has this number.
# JAX's agreement protocol needs one count for the life of the process.
_points = itertools.count()
# A launcher such as `timeout` passes on the Ctrl-C that its whole process group has just received.
_SECONDS_OF_ONE_PRESS = 0.25


class Interrupted(BaseException):  # Not an Exception: no library in between may swallow it.
    """Leaves the current step or evaluation."""


class Interrupts:
    """While entered, Ctrl-C, SIGTERM and SIGHUP are only noted. A second Ctrl-C acts as usual.

    A pipe on stdout or stderr that its reader has closed counts as SIGPIPE.
    """

    def __init__(self) -> None:
        import jax

        self._received: int | None = None
        self._first_press: float | None = None
        self._is_insistent = False
        self._is_shared = jax.process_count() > 1
        self._signals: list[int] = []
        self._has_spoken = threading.Lock()
        self._stack = contextlib.ExitStack()

    def __enter__(self) -> Self:
        self._output_is_closed = self._stack.enter_context(guarded_outputs())
        if threading.current_thread() is not threading.main_thread():
            return self
        self._signals = [signal.SIGINT]
        if not self._is_shared:  # Else JAX has its own handler, which tells all processes.
            self._signals.append(signal.SIGTERM)
        if signal.getsignal(signal.SIGHUP) == signal.SIG_DFL:  # Under `nohup` it is ignored.
            self._signals.append(signal.SIGHUP)
        for number in self._signals:
            previous = signal.signal(number, self._handle)
            self._stack.callback(
                signal.signal, number, signal.SIG_DFL if previous is None else previous
            )
        self._stack.enter_context(listening(self._hear))
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Turns `Interrupted` into what the signal would have done to the program."""
        self._stack.close()
        if kind is not Interrupted:
            return
        if self._received == signal.SIGINT:
            raise KeyboardInterrupt from None
        raise SystemExit(128 + (self._received or signal.SIGTERM)) from None

    def check(self) -> None:
        """Raises `Interrupted` on all processes at the same call. It never waits for a device."""
        if self._received is None and self._output_is_closed():
            self._ask_to_stop(signal.SIGPIPE)
        if self._is_shared:
            from jax.experimental import multihost_utils

            has_to_stop = multihost_utils.reached_preemption_sync_point(next(_points))
        else:
            has_to_stop = self._received is not None
        if has_to_stop:
            self._acknowledge(self._received or signal.SIGTERM)
            raise Interrupted

    def _hear(self, number: int) -> None:
        """On the listening thread, as the signal arrives."""
        if number not in self._signals:
            return
        self._acknowledge(number)
        if number != signal.SIGINT or self._is_insistent:
            return
        if self._first_press is None:
            self._first_press = time.monotonic()
        elif time.monotonic() - self._first_press > _SECONDS_OF_ONE_PRESS:
            self._is_insistent = True
            os.kill(os.getpid(), signal.SIGINT)  # The handler may have run already.

    def _handle(self, number: int, _frame: object) -> None:
        """On the main thread, once for all of a kind that came while it was in native code."""
        if number == signal.SIGINT and self._is_insistent:
            raise KeyboardInterrupt
        self._ask_to_stop(number)

    def _ask_to_stop(self, number: int) -> None:
        self._received = number
        if self._is_shared:
            os.kill(os.getpid(), signal.SIGTERM)

    def _acknowledge(self, number: int) -> None:
        if not self._has_spoken.acquire(blocking=False):
            return
        if number == signal.SIGINT:
            acknowledge("Stopping once the work so far is saved. Ctrl-C again does not save it.")
        elif number == signal.SIGPIPE:
            acknowledge("The output was closed. Stopping once the work so far is saved.")
        else:
            acknowledge(f"{signal.Signals(number).name}: stopping once the work so far is saved.")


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


class _GuardedStream:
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
        guarded = [
            stream for stream in (sys.stdout, sys.stderr) if isinstance(stream, _GuardedStream)
        ]
        yield lambda: any(stream.has_lost_reader for stream in guarded)


def _needs_guard(stream: object) -> bool:
    return stream is not None and not isinstance(stream, _GuardedStream)


@contextlib.contextmanager
def _guarding(name: str) -> Iterator[None]:
    stream = getattr(sys, name)
    output = _GuardedStream(stream)
    setattr(sys, name, output)
    try:
        yield
    finally:
        output.finish()
        if getattr(sys, name) is output:  # Else a library has put its own on top, to stay.
            setattr(sys, name, stream)
