"""The TensorBoard back end, and its event files.

It takes only the protocol buffers from TensorBoard, and imports them on first use. TensorBoard's
own file writer imports TensorFlow, and tensorboardX imports PyTorch where that is installed.
"""

import io
import os
import struct
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import google_crc32c
import numpy as np
from etils import epath

from t5x_metrics._src.base.files import LogFile, write_atomically
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.metrics.histogram import Buckets
from t5x_metrics._src.writers.writer import (
    Writer,
    first_process_only,
    to_buckets,
    to_numbers,
    to_pixels,
)

EVENTS = "events.out.tfevents."  # How the name of each file starts.
# A TFRecord is its length and then its bytes, each followed by a checksum.
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")
_HEADER_SIZE = _LENGTH.size + _CHECKSUM.size
_Value = dict[str, Any]  # The fields of a `Summary.Value` protocol buffer.


def new_file(folder: epath.Path) -> epath.Path:
    """TensorBoard reads files in the order of their names, and never goes back to one."""
    return folder / f"{EVENTS}{time.time():.6f}.{os.getpid()}"


def first_record() -> bytes:
    return record(file_version="brain.Event:2")


def record(**fields: Any) -> bytes:
    """Takes the fields of an `Event` protocol buffer."""
    from tensorboard.compat.proto.event_pb2 import Event

    data = Event(wall_time=time.time(), **fields).SerializeToString()
    length = _LENGTH.pack(len(data))
    return length + _masked_checksum(length) + data + _masked_checksum(data)


def announce_restart(folder: epath.Path, step: int) -> None:
    """Has a TensorBoard that is running forget what it has read of the steps after `step`."""
    start = record(step=step + 1, session_log={"status": "START"})
    # TensorBoard takes the first start that it ever sees for no restart.
    write_atomically(new_file(folder), first_record() + start + start)


def keep_events(content: bytes, keep: Callable[[int], bool]) -> bytes:
    """A file's content with only the steps to keep, and no record that is torn or damaged."""
    from tensorboard.compat.proto.event_pb2 import Event

    kept = []
    for whole, data in _records(content):
        event = Event.FromString(data)
        if keep(event.step) or event.file_version:
            kept.append(whole)
    return b"".join(kept)


def last_step(content: bytes) -> int:
    """The latest step that has values, or -1."""
    from tensorboard.compat.proto.event_pb2 import Event

    events = (Event.FromString(data) for _, data in _records(content))
    return max((event.step for event in events if event.HasField("summary")), default=-1)


def _records(content: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yields each sound record with its data. After one that is not, it looks for the next."""
    start = 0
    while start + _HEADER_SIZE <= len(content):
        end = _end_of_record(content, start)
        if end is None:
            start += 1
        else:
            yield content[start:end], content[start + _HEADER_SIZE : end - _CHECKSUM.size]
            start = end


def _end_of_record(content: bytes, start: int) -> int | None:
    (length,) = _LENGTH.unpack_from(content, start)
    data_start = start + _HEADER_SIZE
    data_end = data_start + length
    is_sound = (
        data_end < len(content)
        and _is_followed_by_checksum(content, start, start + _LENGTH.size)
        and _is_followed_by_checksum(content, data_start, data_end)
    )
    return data_end + _CHECKSUM.size if is_sound else None


def _is_followed_by_checksum(content: bytes, start: int, end: int) -> bool:
    return content[end : end + _CHECKSUM.size] == _masked_checksum(content[start:end])


def _masked_checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    rotated = crc >> 15 | crc << 17
    return _CHECKSUM.pack((rotated + 0xA282EAD8) & 0xFFFFFFFF)


@first_process_only
class TensorBoardWriter(Writer):
    """Writes scalars, text, histograms, images and hyperparameters as TensorBoard events.

    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as log_dir:
    ...     TensorBoardWriter(log_dir).write_scalars(1, {"loss": 0.5})
    ...     os.listdir(log_dir)[0].startswith("events.out.tfevents")
    True
    """

    def __init__(self, log_dir: epath.PathLike) -> None:
        self._log_dir = to_path(log_dir)
        self._file: LogFile | None = None

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        numbers = to_numbers(scalars)
        self._write(step, [{"tag": tag, "simple_value": value} for tag, value in numbers.items()])

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        self._write(step, [_text(tag, text) for tag, text in texts.items()])

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        self._write(step, [_image(tag, to_pixels(batch)) for tag, batch in images.items()])

    def write_histograms(
        self, step: int, arrays: Mapping[str, Any], num_buckets: Mapping[str, int] | None = None
    ) -> None:
        counted = to_buckets(arrays, num_buckets)
        self._write(step, [_histogram(tag, buckets) for tag, buckets in counted.items()])

    def write_hparams(self, hparams: Mapping[str, Any]) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        plain = {
            name: value if isinstance(value, int | float | str) else str(value)
            for name, value in hparams.items()
        }
        # With no trial id, TensorBoard names the trial after its folder.
        self._write(0, hparams_pb(plain, trial_id="").value)

    def flush(self) -> None:
        if self._file:
            self._file.flush()

    def _write(self, step: int, values: Iterable[_Value]) -> None:
        content = record(step=int(step), summary={"value": values})
        if self._file is None:
            self._file = LogFile(new_file(self._log_dir))
            content = first_record() + content
        self._file.append(content)


def _text(tag: str, text: str) -> _Value:
    return {
        "tag": tag,
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {
            "dtype": "DT_STRING",
            "tensor_shape": {"dim": [{"size": 1}]},
            "string_val": [text.encode()],
        },
    }


def _image(tag: str, pixels: np.ndarray) -> _Value:
    """One picture, with the images side by side."""
    import PIL.Image

    strip = np.concatenate(list(pixels), axis=1)
    png = io.BytesIO()
    PIL.Image.fromarray(strip).save(png, format="PNG")
    height, width, channels = strip.shape
    return {
        "tag": tag,
        "image": {
            "height": height,
            "width": width,
            "colorspace": channels,
            "encoded_image_string": png.getvalue(),
        },
    }


def _histogram(tag: str, buckets: Buckets) -> _Value:
    counts = buckets.value
    return {
        "tag": tag,
        "histo": {
            "min": buckets.edges[0],
            "max": buckets.edges[-1],
            "num": counts.sum(),
            "sum": counts @ buckets.centres,
            "sum_squares": counts @ buckets.centres**2,
            "bucket_limit": buckets.edges[1:].tolist(),
            "bucket": counts.tolist(),
        },
    }
