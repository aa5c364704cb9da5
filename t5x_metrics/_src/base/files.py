"""File operations that work on local and `gs://` paths alike, and on a disk that fills up."""

import contextlib
import os
import pathlib
from collections.abc import Iterator
from typing import Any

from etils import epath

from t5x_metrics._src.base.paths import to_path


class NotWrittenYet(OSError):
    """A write has failed. Its content is kept, and goes out with the next write or flush."""


def is_local(path: epath.PathLike) -> bool:
    return "://" not in os.fspath(path)


def files_below(path: epath.Path) -> Iterator[epath.Path]:
    """The files in a folder at any depth, or the file itself."""
    if path.is_dir():
        for child in sorted(path.iterdir()):
            yield from files_below(child)
    elif path.exists():
        yield path


def write_atomically(path: epath.Path, content: bytes) -> None:
    """Leaves the old content or the new, wherever the process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_local(path):
        # TensorBoard would read a leftover that has `tfevents` in its name.
        name = path.name.replace("tfevents", "events")
        partial = path.with_name(f".{name}.partial")
        try:
            with open(partial, "wb") as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())  # Else a power cut may leave the name on an empty file.
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(partial)
            error.filename = os.fspath(path)  # A full disk's error names no file.
            raise
        partial.replace(path)
    else:  # An object appears whole or not at all.
        path.write_bytes(content)


class LogFile:
    """A file that grows at its end. A local one is always current; a remote one on `flush`.

    A method that raises `NotWrittenYet` has kept the content for the next call.
    """

    def __init__(self, path: epath.Path) -> None:
        self._path = path
        # Objects cannot be appended to, so a remote file is kept here and uploaded whole.
        self._remote: bytearray | None = None
        self._needs_upload = False
        if is_local(path):
            self._local = Appender(path)
        else:
            self._remote = bytearray(path.read_bytes() if path.exists() else b"")

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Opens the file anew, so that a pickle needs to hold no more than its path."""
        LogFile.__init__(self, to_path(state["_path"]))
        vars(self).update(
            {name: state[name] for name in vars(self) if name != "_path" and name in state}
        )

    def append(self, content: bytes, *, replacing: int = 0) -> None:
        """Adds `content` in place of the last `replacing` bytes."""
        if self._remote is None:
            self._local.append(content, replacing=replacing)
        else:
            self._remote[len(self._remote) - replacing :] = content
            self._needs_upload = True

    def is_as_left(self) -> bool:
        """Whether nothing else has changed the file since the last `append`."""
        return self._remote is not None or self._local.is_as_left()

    def flush(self) -> None:
        if self._remote is None:
            self._local.flush()
            return
        if not self._needs_upload:
            return
        try:
            self._path.write_bytes(bytes(self._remote))
        except Exception as error:  # Each bucket's client has its own.
            raise NotWrittenYet(f"{self._path}: {error}") from error
        self._needs_upload = False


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
