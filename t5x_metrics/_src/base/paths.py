"""Makes every path, local or in a bucket. It is the one user of epath's private parts.

epath's own class reads `/hf/x` as `hf://x`, resolves `gs://b/x` to a local path, cannot `stat` a
file whose owner has no name, and imports TensorFlow to reach a bucket. These subclasses do not,
and Orbax keeps the class of a path that it is given.
"""

import os
import stat
import tempfile
import threading
import time
from typing import Any, Self

from etils import epath
from etils.epath import backend, gpath, stat_utils

_SCHEMES = ("gs", "s3", "az", "hf")
_SECONDS_BETWEEN_WRITES = 1.0  # Cloud Storage refuses faster writes to one object.


def to_path(path: epath.PathLike) -> epath.Path:
    text = os.fspath(path)
    scheme, is_url, _ = text.partition("://")
    if is_url and scheme in _SCHEMES:
        return _RemotePath(text)
    if is_url:
        raise ValueError(f"{text} is neither a local path nor one in a bucket, such as gs://b/x.")
    if text.startswith("gs:/"):
        raise ValueError(
            f"{text} lacks the second slash of gs://, which pathlib removes. Pass it as a string."
        )
    return _LocalPath(text)


def spelled_for_epath(path: str) -> str:
    """For a library that makes epath's own paths. The system reads `//hf/x` as `/hf/x`."""
    is_misread = path.startswith(tuple(f"/{scheme}/" for scheme in _SCHEMES))
    return f"/{path}" if is_misread else path


def epath_can_stat_files_in(folder: epath.PathLike) -> bool:
    """Whether a new file there gets an owner and a group that have names."""
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        try:
            epath.Path(spelled_for_epath(file.name)).stat()
        except KeyError:
            return False
    return True


class _LocalPath(gpath.PosixGPath):
    @property
    def _uri_scheme(self) -> None:
        return None

    def stat(self) -> stat_utils.StatResult:
        found = os.stat(self)
        is_folder = stat.S_ISDIR(found.st_mode)
        return stat_utils.StatResult(
            is_folder, found.st_size, int(found.st_mtime), mode=found.st_mode
        )


class _Buckets(backend._FileSystemSpecBackend):
    def fs(self, path: epath.PathLike) -> Any:
        import fsspec

        scheme, _, _ = os.fspath(path).partition("://")
        # A remembered listing would hide what TensorStore and other processes write.
        options = {"use_listings_cache": False}
        if scheme == "gs":  # Else an object in a zonal bucket stays open for appending.
            options["finalize_on_close"] = True
        return fsspec.filesystem(scheme, **options)

    def listdir(self, path: epath.PathLike) -> list[str]:
        # Other tools mark a folder with an empty object, which is listed inside it with no name.
        return [name for name in super().listdir(path) if name]

    # fsspec's `rm` and `mv` read a name as a glob: removing `run[1]` would remove `run1`.
    def rmtree(self, path: epath.PathLike) -> None:
        files = self.fs(path)
        names = files.find(os.fspath(path))
        if not names:
            raise FileNotFoundError(path)
        for name in names:
            files.rm_file(name)

    def remove(self, path: epath.PathLike) -> None:
        self.fs(path).rm_file(os.fspath(path))

    def replace(self, path: epath.PathLike, dst: epath.PathLike) -> None:
        _pace.wait_for(os.fspath(dst))
        self.fs(path).cp_file(os.fspath(path), os.fspath(dst))
        _pace.note_write(os.fspath(dst))
        self.remove(path)


class _Pace:
    """Keeps a second between the end of one write to an object and the start of the next."""

    def __init__(self) -> None:
        self._free_at: dict[str, float] = {}
        self._lock = threading.Lock()

    def wait_for(self, name: str) -> None:
        time.sleep(max(0.0, self._free_at.get(name, 0.0) - time.monotonic()))

    def note_write(self, name: str) -> None:
        now = time.monotonic()
        with self._lock:
            self._free_at = {other: free for other, free in self._free_at.items() if free > now}
            self._free_at[name] = now + _SECONDS_BETWEEN_WRITES


_buckets, _pace = _Buckets(), _Pace()


class _RemotePath(gpath.PosixGPath):
    @property
    def _backend(self) -> backend.Backend:
        return _buckets

    def resolve(self, strict: bool = False) -> Self:
        return self

    def write_bytes(self, data: bytes) -> int:
        """The object appears whole or not at all."""
        name = os.fspath(self)
        _pace.wait_for(name)
        try:
            _buckets.fs(name).pipe_file(name, data)
        except FileNotFoundError as error:  # Its message is only the request's address.
            raise FileNotFoundError(f"Cannot write {name}: there is no such bucket.") from error
        _pace.note_write(name)
        return len(data)

    def write_text(self, data: str, encoding: str | None = None, errors: str | None = None) -> int:
        self.write_bytes(data.encode(encoding or "utf-8", errors or "strict"))
        return len(data)
