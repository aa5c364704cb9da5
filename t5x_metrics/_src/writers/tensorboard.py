"""The TensorBoard back end."""

import os
import struct
import time
from collections.abc import Iterable, Mapping
from typing import Any

import google_crc32c
import numpy as np
from etils import epath
from tensorboardX import summary
from tensorboardX.proto.event_pb2 import Event
from tensorboardX.proto.summary_pb2 import Summary

from t5x_metrics._src.base.files import LogFile, write_atomically
from t5x_metrics._src.metrics.histogram import Buckets
from t5x_metrics._src.writers.writer import (
    CountingWriter,
    first_process_only,
    to_numbers,
    to_pixels,
)

_Message = Any  # tensorboardX's protocol buffers are untyped.


@first_process_only
class TensorBoardWriter(CountingWriter):
    """Writes scalars, text, histograms, images and hyperparameters as TensorBoard events.

    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as log_dir:
    ...     TensorBoardWriter(log_dir).write_scalars(1, {"loss": 0.5})
    ...     os.listdir(log_dir)[0].startswith("events.out.tfevents")
    True
    """

    def __init__(self, log_dir: epath.PathLike) -> None:
        self._log_dir = epath.Path(log_dir)
        self._file: LogFile | None = None

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        numbers = to_numbers(scalars)
        self._write(step, [Summary.Value(tag=tag, simple_value=x) for tag, x in numbers.items()])

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        self._write(step, [_tagged(tag, summary.text("", text)) for tag, text in texts.items()])

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        strips = {tag: np.concatenate(list(to_pixels(x)), axis=1) for tag, x in images.items()}
        values = [Summary.Value(tag=tag, image=summary.make_image(x)) for tag, x in strips.items()]
        self._write(step, values)

    def _write_buckets(self, step: int, histograms: Mapping[str, Buckets]) -> None:
        self._write(step, [_histogram(tag, buckets) for tag, buckets in histograms.items()])

    def write_hparams(self, hparams: Mapping[str, Any]) -> None:
        plain = {k: v if isinstance(v, int | float | str) else str(v) for k, v in hparams.items()}
        _, session_start, _ = summary.hparams(plain, {})
        self._write(0, session_start.value)

    def flush(self) -> None:
        if self._file:
            self._file.flush()

    # tensorboardX's own file writer has a thread that hides failures and cannot be drained.
    def _write(self, step: int, values: Iterable[_Message]) -> None:
        now = time.time()
        if self._file is None:
            self._file = LogFile(self._log_dir / f"events.out.tfevents.{now:.6f}.{os.getpid()}")
            self._file.append(_record(Event(wall_time=now, file_version="brain.Event:2")))
        event = Event(wall_time=now, step=int(step), summary=Summary(value=values))
        self._file.append(_record(event))


def drop_events_after(path: epath.Path, step: int) -> None:
    """Drops an event file's later steps, and a last record that a kill cut short."""
    content, kept, start = path.read_bytes(), [], 0
    while start + 12 <= len(content):
        end = start + 16 + struct.unpack_from("<Q", content, start)[0]
        if end > len(content):
            break
        event = Event.FromString(content[start + 12 : end - 4])
        if event.step <= step or event.file_version:
            kept.append(content[start:end])
        start = end
    if len(kept) <= 1:
        path.unlink()
    elif sum(map(len, kept)) < len(content):
        write_atomically(path, b"".join(kept))


def _record(event: _Message) -> bytes:
    """Frames an event as a TFRecord: its length and its bytes, each with a masked checksum."""

    def checked(data: bytes) -> bytes:
        crc = google_crc32c.value(data)
        return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)

    data = event.SerializeToString()
    return checked(struct.pack("<Q", len(data))) + checked(data)


def _tagged(tag: str, single: _Message) -> _Message:
    single.value[0].tag = tag
    return single.value[0]


def _histogram(tag: str, buckets: Buckets) -> _Message:
    counts, centres, edges = buckets.value, buckets.centres, buckets.edges
    totals = counts.sum(), counts @ centres, counts @ centres**2
    limits = edges[1:].tolist(), counts.tolist()
    return _tagged(tag, summary.histogram_raw("", edges[0], edges[-1], *totals, *limits))
