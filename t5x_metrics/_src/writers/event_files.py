"""TensorBoard's event files: their records, and going back to an earlier step."""

import os
import struct
import time
from collections.abc import Callable, Iterator
from typing import Any

import google_crc32c
from etils import epath

from t5x_metrics._src.base.files import write_atomically

EVENTS = "events.out.tfevents."  # How the name of each file starts.
# A TFRecord is its length and then its bytes, each followed by a checksum.
_LENGTH, _CHECKSUM = struct.Struct("<Q"), struct.Struct("<I")
_HEADER_SIZE = _LENGTH.size + _CHECKSUM.size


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
