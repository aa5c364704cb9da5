"""Appends to a local file on a disk that may be full for a while."""

import contextlib
import os
import pathlib


class NotWrittenYet(OSError):
    """A write has failed. Its content is kept, and goes out with the next write or flush."""


class Appender:
    """Never leaves a part of a write in the file, and never passes over one."""

    def __init__(self, path: os.PathLike[str]) -> None:
        self._path = pathlib.Path(path)
        self._size = self._size_now()
        self._backlog = bytearray()
        self._replacing = 0  # How many of the file's last bytes the backlog replaces.

    def append(self, content: bytes, *, replacing: int = 0) -> None:
        """Adds `content` in place of the last `replacing` bytes."""
        in_backlog = min(replacing, len(self._backlog))
        self._backlog[len(self._backlog) - in_backlog :] = content
        self._replacing += replacing - in_backlog
        self.flush()

    def is_as_left(self) -> bool:
        """Whether nothing else has changed the file since the last write."""
        return self._size_now() == self._size

    def flush(self) -> None:
        if not self._backlog:
            return
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666)
            try:
                size = _replace_end(descriptor, self._replacing, bytes(self._backlog))
            finally:
                os.close(descriptor)
        except OSError as error:
            raise NotWrittenYet(error.errno, error.strerror, str(self._path)) from error
        self._size = size
        self._backlog.clear()
        self._replacing = 0

    def _size_now(self) -> int:
        return self._path.stat().st_size if self._path.exists() else 0


def _replace_end(descriptor: int, count: int, content: bytes) -> int:
    """Returns the file's new size. After a failure the file is as it was."""
    size = os.fstat(descriptor).st_size
    start = max(0, size - count)
    replaced = os.pread(descriptor, count, start)
    try:
        written = 0
        while written < len(content):  # A disk that fills takes a part, and then fails.
            written += os.pwrite(descriptor, content[written:], start + written)
    except OSError:
        with contextlib.suppress(OSError):
            os.ftruncate(descriptor, size)
            os.pwrite(descriptor, replaced, start)
        raise
    os.ftruncate(descriptor, start + written)
    return start + written
