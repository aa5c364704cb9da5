"""Turns a signal or a closed pipe into a stop at a point that all processes agree on."""

import contextlib
import itertools
import os
import signal
import threading
import time
from typing import Self

import jax
from jax.experimental import multihost_utils

from t5x_metrics._src.base.signals import acknowledge, guarded_outputs, listening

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
