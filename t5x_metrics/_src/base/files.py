"""File operations that work on local and `gs://` paths alike."""

import os

from etils import epath


def is_local(path: epath.PathLike) -> bool:
    return "://" not in os.fspath(path)


def write_atomically(path: epath.Path, content: bytes) -> None:
    """Leaves the old content or the new, wherever the process is killed."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if is_local(path):
        # TensorBoard would read a leftover that has `tfevents` in its name.
        name = path.name.replace("tfevents", "events")
        partial = path.with_name(f".{name}.partial")
        partial.write_bytes(content)
        partial.replace(path)
    else:  # An object appears whole or not at all.
        path.write_bytes(content)


class LogFile:
    """A file that grows at its end. A local one is always current; a remote one on `flush`."""

    def __init__(self, path: epath.Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        self._path = path
        self._size = 0
        # Objects cannot be appended to, so a remote file is kept here and uploaded whole.
        self._remote: bytearray | None = None
        if not is_local(path):
            self._remote = bytearray(path.read_bytes() if path.exists() else b"")

    def append(self, content: bytes, *, replacing: int = 0) -> None:
        """Adds `content` in place of the last `replacing` bytes."""
        if self._remote is not None:
            self._remote[len(self._remote) - replacing :] = content
            return
        with os.fdopen(os.open(self._path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
            file.seek(-replacing, os.SEEK_END)
            file.write(content)
            self._size = file.truncate()

    def is_as_left(self) -> bool:
        """Whether nothing else has changed the file since the last `append`."""
        if self._remote is not None:
            return True
        return self._path.exists() and self._path.stat().length == self._size

    def flush(self) -> None:
        if self._remote is not None:
            self._path.write_bytes(bytes(self._remote))
