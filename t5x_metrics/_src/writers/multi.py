"""Fans writes out to several back ends, each on a thread of its own."""

import collections
import concurrent.futures
import functools
import logging
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from etils import epath

from t5x_metrics._src.base.files import NotWrittenYet
from t5x_metrics._src.writers.jsonl import JsonlWriter
from t5x_metrics._src.writers.tensorboard import TensorBoardWriter
from t5x_metrics._src.writers.terminal import TerminalWriter
from t5x_metrics._src.writers.writer import AnyWriter, CountedValues, Writer, method_of

_logger = logging.getLogger(__name__)
_MAX_PENDING = 10_000  # Bounds memory behind a back end that has stalled.


class Lane:
    """Runs one back end's calls in order, in the background, and remembers its first failure.

    Attributes:
      error: the first failure that lost something.
      delay: why the back end holds content that it has not stored, until a flush succeeds.
    """

    def __init__(self, writer: AnyWriter) -> None:
        if not callable(getattr(writer, "write_scalars", None)):
            raise TypeError(f"{writer!r} is no writer: it has no `write_scalars` method.")
        self.name = type(writer).__name__
        self.error: Exception | None = None
        self.delay: NotWrittenYet | None = None
        self._writer = writer
        self._thread = concurrent.futures.ThreadPoolExecutor(1, self.name)
        self._pending: collections.deque[concurrent.futures.Future[None]] = collections.deque()
        self._closed = False
        self._latest_flush: object = None
        self._lock = threading.Lock()

    def submit(self, method: str, *args: Any, **kwargs: Any) -> None:
        self._enqueue(functools.partial(self._call, method, args, kwargs))

    def flush_soon(self) -> None:
        """A later request replaces one that still waits: a flush to a bucket may take a second."""
        request = self._latest_flush = object()

        def flush_if_latest() -> None:
            if request is self._latest_flush:
                self._call("flush", (), {})

        self._enqueue(flush_if_latest)

    def _enqueue(self, call: Callable[[], None]) -> None:
        if jax.process_index() != 0:
            return
        with self._lock:
            if self._closed:
                raise ValueError(f"{self.name} is closed. Create a new writer.")
            try:
                self._pending.append(self._thread.submit(call))
            except RuntimeError:  # Python is exiting, and has drained its threads.
                call()
            while self._pending and (self._pending[0].done() or len(self._pending) > _MAX_PENDING):
                self._pending.popleft().result()

    def wait(self) -> None:
        with self._lock:
            pending = list(self._pending)
        concurrent.futures.wait(pending)

    def begin_closing(self) -> None:
        if not self._closed:
            self.submit("close")
            self._closed = True
            self._thread.shutdown(wait=False)

    def _call(self, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        try:
            method_of(self._writer, method)(*args, **kwargs)
            if method in ("flush", "close"):
                self.delay = None
        except NotWrittenYet as delay:
            if self.delay is None:
                _logger.warning("%s.%s failed: %s. It will try again.", self.name, method, delay)
            self.delay = delay
        except Exception as error:
            if self.error is None:
                self.error = error
                _logger.warning("%s.%s failed: %s. Other writers go on.", self.name, method, error)


class MultiWriter(Writer):
    """Writes to several writers in the background, and only on process 0.

    A writer that is slow or fails costs the others nothing. Its first failure is logged as a
    warning at once, and raised by `close` after every writer has been closed. What a full disk
    refused is written once there is room, and is then no failure.

    >>> from t5x_metrics import TerminalWriter
    >>> writer = MultiWriter([TerminalWriter()])
    >>> writer.write_scalars(1, {"loss": 0.5}); writer.close()
    step 1  loss 0.5
    """

    def __init__(self, writers: Sequence[AnyWriter]) -> None:
        self._lanes = [Lane(writer) for writer in writers]

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        self._send("write_scalars", int(step), _snapshot(scalars))

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        self._send("write_texts", int(step), dict(texts))

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        self._send("write_images", int(step), _snapshot(images))

    def write_histograms(
        self, step: int, arrays: Mapping[str, Any], num_buckets: Mapping[str, int] | None = None
    ) -> None:
        if num_buckets is None:  # A user's writer may not take it.
            self._send("write_histograms", int(step), _snapshot(arrays))
        else:
            self._send("write_histograms", int(step), _snapshot(arrays), num_buckets)

    def write_hparams(self, hparams: Mapping[str, Any]) -> None:
        self._send("write_hparams", dict(hparams))

    def write_audios(self, step: int, audios: Mapping[str, Any], *, sample_rate: int) -> None:
        self._send("write_audios", int(step), _snapshot(audios), sample_rate=sample_rate)

    def write_videos(self, step: int, videos: Mapping[str, Any]) -> None:
        self._send("write_videos", int(step), _snapshot(videos))

    def write_summaries(
        self, step: int, values: Mapping[str, Any], metadata: Mapping[str, Any] | None = None
    ) -> None:
        self._send("write_summaries", int(step), _snapshot(values), metadata)

    def note_failure(self, error: BaseException) -> None:
        self._send("note_failure", error)

    def flush(self) -> None:
        self._send("flush")
        for lane in self._lanes:
            lane.wait()

    def close(self) -> None:
        for lane in self._lanes:
            lane.begin_closing()
        for lane in self._lanes:
            lane.wait()
        failures = [(lane.name, lane.error or lane.delay) for lane in self._lanes]
        failures = [(name, error) for name, error in failures if error]
        if failures:
            reasons = "; ".join(f"{name}: {error}" for name, error in failures)
            _, first_error = failures[0]
            raise RuntimeError(f"Some logs were not written. {reasons}") from first_error

    def _send(self, method: str, *args: Any, **kwargs: Any) -> None:
        for lane in self._lanes:
            lane.submit(method, *args, **kwargs)


class LanesWriter(MultiWriter):
    """A MultiWriter on lanes that exist already, and that others may share."""

    def __init__(self, lanes: Sequence[Lane]) -> None:
        self._lanes = list(lanes)


def _snapshot(value: Any) -> Any:
    """Copies arrays, dicts and lists, which the caller may change or donate before the write."""
    if isinstance(value, Mapping):
        return {key: _snapshot(part) for key, part in value.items()}
    if isinstance(value, list):
        return [_snapshot(part) for part in value]
    # Counted values are made for this write, and a copy of them would lose the counts.
    if isinstance(value, np.ndarray | jax.Array) and not isinstance(value, CountedValues):
        return value.copy()
    return value


def create_logger(log_dir: epath.PathLike | None, enable: bool = True) -> MultiWriter:
    """Returns a background writer to the terminal and, if `enable`, to TensorBoard and JSONL.

    >>> logger = create_logger("runs/unused", enable=False)
    >>> logger.write_scalars(1, {"loss": 0.5}); logger.close()
    step 1  loss 0.5
    """
    if not enable:
        return MultiWriter([TerminalWriter()])
    if log_dir is None:
        raise ValueError("`create_logger` needs a `log_dir`, or `enable=False`.")
    return MultiWriter([TerminalWriter(), TensorBoardWriter(log_dir), JsonlWriter(log_dir)])
