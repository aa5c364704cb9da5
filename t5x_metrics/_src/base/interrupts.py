"""Turns SIGTERM and Ctrl-C into a stop at a point that all processes agree on."""

import itertools
import os
import signal
import threading
from typing import Any, Self

import jax
from jax.experimental import multihost_utils

# JAX's agreement protocol needs one count for the life of the process.
_points = itertools.count()


class Interrupted(BaseException):  # Not an Exception: no library in between may swallow it.
    """Leaves the current step or evaluation."""


class Interrupts:
    """While entered, a first signal is only noted, and a second Ctrl-C acts as usual."""

    def __init__(self) -> None:
        self._received: int | None = None
        self._previous: dict[int, Any] = {}
        self._is_shared = jax.process_count() > 1

    def __enter__(self) -> Self:
        # With several processes JAX has its own handler for SIGTERM, which tells all of them.
        signals = [signal.SIGINT] if self._is_shared else [signal.SIGINT, signal.SIGTERM]
        if threading.current_thread() is threading.main_thread():
            self._previous = {number: signal.signal(number, self._note) for number in signals}
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Turns `Interrupted` into what the signal would have done to the program."""
        for number, handler in self._previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if kind is Interrupted:
            if self._received == signal.SIGINT:
                raise KeyboardInterrupt from None
            raise SystemExit(128 + signal.SIGTERM) from None

    def check(self) -> None:
        """Raises `Interrupted` on all processes at the same call. It never waits for a device."""
        if self._is_shared:
            if multihost_utils.reached_preemption_sync_point(next(_points)):
                raise Interrupted
        elif self._received:
            raise Interrupted

    def _note(self, number: int, _frame: object) -> None:
        if number == signal.SIGINT and self._received == signal.SIGINT:
            raise KeyboardInterrupt
        self._received = number
        if self._is_shared:
            os.kill(os.getpid(), signal.SIGTERM)
