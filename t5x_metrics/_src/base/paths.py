"""Makes every path, local or in a bucket.

What `epath.Path(text)` makes reads `/hf/x` as `hf://x`, resolves `gs://b/x` to a local path, cannot
`stat` a file whose owner has no name, and imports TensorFlow to reach a bucket. The two classes
here do not. They are registered with epath, so Orbax keeps a path that it is given.
"""

import contextlib
import datetime
import glob
import os
import stat
import tempfile
import threading
import time
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

from etils import epath

_SCHEMES = ("gs", "s3", "az", "hf")
_SECONDS_BETWEEN_WRITES = 1.0  # Cloud Storage refuses faster writes to one object.


def to_path(path: epath.PathLike) -> epath.Path:
    text = os.fspath(path)
    scheme, is_url, rest = text.partition("://")
    if is_url and scheme in _SCHEMES:
        return _RemotePath(f"/{scheme}/{rest}")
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
            _plain(file.name).stat()
        except KeyError:
            return False
    return True


def _plain(path: epath.PathLike) -> epath.Path:
    return epath.Path(spelled_for_epath(os.fspath(path)))


class _Stat(NamedTuple):
    """epath's fields, but for the names of the owner and the group."""

    is_directory: bool
    length: int
    mtime: int
    mode: int | None = None


def _as_epath_does(name: str) -> Any:
    return lambda self, *args, **options: getattr(_plain(self), name)(*args, **options)


def _as_epath_moves(name: str) -> Any:
    def method(self: epath.Path, target: epath.PathLike, *args: Any, **options: Any) -> epath.Path:
        getattr(_plain(self), name)(_plain(target), *args, **options)
        return to_path(target)

    return method


@epath.register_path_cls
class _LocalPath(epath.Path):
    exists, is_dir, open = map(_as_epath_does, ["exists", "is_dir", "open"])
    mkdir, rmdir, rmtree, unlink = map(_as_epath_does, ["mkdir", "rmdir", "rmtree", "unlink"])
    copy, rename, replace = map(_as_epath_moves, ["copy", "rename", "replace"])

    def expanduser(self) -> Self:
        return type(self)(os.path.expanduser(self))

    def resolve(self, strict: bool = False) -> Self:
        return type(self)(os.path.abspath(self))

    def iterdir(self) -> Iterator[Self]:
        return (self / each.name for each in _plain(self).iterdir())

    def glob(self, pattern: str) -> Iterator[Self]:
        return (self / name for name in glob.glob(pattern, root_dir=self, recursive=True))

    def walk(self, *, top_down: bool = True, on_error: Any = None) -> Iterator[Any]:
        return ((to_path(folder), *names) for folder, *names in os.walk(self, top_down, on_error))

    def stat(self) -> Any:
        found = os.stat(self)
        return _Stat(stat.S_ISDIR(found.st_mode), found.st_size, int(found.st_mtime), found.st_mode)


@epath.register_path_cls
class _RemotePath(epath.Path):
    """`gs://b/x` has the parts of `/gs/b/x`, as in epath. fsspec reaches it."""

    def __str__(self) -> str:
        if not self.root or len(self.parts) < 2:
            return super().__str__()
        return f"{self.parts[1]}://{'/'.join(self.parts[2:])}"

    as_uri = __str__

    @property
    def _files(self) -> Any:
        import fsspec

        # A remembered listing would hide what TensorStore and other processes write.
        options = {"use_listings_cache": False}
        if self.parts[1] == "gs":  # Else an object in a zonal bucket stays open for appending.
            options["finalize_on_close"] = True
        return fsspec.filesystem(self.parts[1], **options)

    def _named(self, name: str) -> Self:
        """fsspec leaves the scheme out of the names that it lists."""
        return type(self)(*self.parts[:2], name)

    def format(self, *args: Any, **options: Any) -> Any:
        return to_path(str(self).format(*args, **options))

    def relative_to(self, other: epath.PathLike) -> Self:  # type: ignore[override]
        return super().relative_to(to_path(other))

    def resolve(self, strict: bool = False) -> Self:
        return self

    def exists(self) -> bool:
        return self._files.exists(str(self))

    def is_dir(self) -> bool:
        return self._files.isdir(str(self))

    def iterdir(self) -> Iterator[Self]:
        names = map(os.path.basename, self._files.ls(str(self), detail=False))
        # Other tools mark a folder with an empty object, which is listed inside it with no name.
        return (self / name for name in names if name and not name.endswith("~"))

    def glob(self, pattern: str) -> Iterator[Self]:
        return map(self._named, self._files.glob(f"{glob.escape(str(self))}/{pattern}"))

    def walk(self, *, top_down: bool = True, on_error: Any = None) -> Iterator[Any]:
        found = self._files.walk(str(self), topdown=top_down, on_error=on_error or "omit")
        return ((self._named(folder), *names) for folder, *names in found)

    def stat(self) -> Any:
        found = self._files.info(str(self))
        changed = found.get("mtime") or 0
        seconds = changed.timestamp() if isinstance(changed, datetime.datetime) else changed
        return _Stat(found["type"] == "directory", found["size"], int(seconds))

    def open(self, mode: str = "r", encoding: Any = None, errors: Any = None, **_: Any) -> Any:
        as_text = {} if "b" in mode else {"encoding": encoding or "utf-8", "errors": errors}
        return self._files.open(str(self), mode, **as_text)

    def write_bytes(self, data: bytes) -> int:
        """The object appears whole or not at all."""
        try:
            with _pace.writing(str(self)):
                self._files.pipe_file(str(self), data)
        except FileNotFoundError as error:  # Its message is only the request's address.
            raise FileNotFoundError(f"Cannot write {self}: there is no such bucket.") from error
        return len(data)

    def write_text(self, data: str, encoding: str | None = None, errors: str | None = None) -> int:
        self.write_bytes(data.encode(encoding or "utf-8", errors or "strict"))
        return len(data)

    def mkdir(self, mode: int | None = None, parents: bool = False, exist_ok: bool = False) -> None:
        """In most buckets this does nothing: a folder is there once an object is in it."""
        if not (parents or exist_ok) and self.exists():
            raise FileExistsError(self)
        self._files.makedirs(str(self), exist_ok=exist_ok)

    # fsspec's `rm`, `cp` and `mv` read a name as a glob: removing `run[1]` would remove `run1`.
    def unlink(self, missing_ok: bool = False) -> None:
        try:
            self._files.rm_file(str(self))
        except FileNotFoundError:
            if not missing_ok:
                raise

    def rmtree(self, missing_ok: bool = False) -> None:
        names = self._files.find(str(self))
        if not names and not missing_ok:
            raise FileNotFoundError(self)
        for name in names:
            self._files.rm_file(name)

    def rmdir(self) -> None:
        if any(self.iterdir()):
            raise OSError(f"{self} is not empty.")
        self.rmtree()

    def copy(self, dst: epath.PathLike, overwrite: bool = False) -> Any:
        target = to_path(dst)
        if target.parts[:2] != self.parts[:2] or not isinstance(target, _RemotePath):
            raise ValueError(f"Cannot copy {self} to {target}, which another client reaches.")
        if not overwrite and target.exists():
            raise FileExistsError(target)
        with _pace.writing(str(target)):
            self._files.cp_file(str(self), str(target))
        return target

    def replace(self, target: epath.PathLike) -> Any:
        moved = self.copy(target, overwrite=True)
        self.unlink()
        return moved

    def rename(self, target: epath.PathLike) -> Any:
        """Of a folder too, as Orbax finishes a checkpoint in any bucket but Google's."""
        moved = to_path(target)
        if moved.exists():
            raise FileExistsError(moved)
        for name in self._files.find(str(self)):
            if not name.endswith("/"):
                file = self._named(name)
                file.copy(moved.joinpath(*file.parts[len(self.parts) :]), overwrite=True)
        self.rmtree()
        return moved


class _Pace:
    """Keeps a second between the end of one write to an object and the start of the next."""

    def __init__(self) -> None:
        self._free_at: dict[str, float] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def writing(self, name: str) -> Iterator[None]:
        time.sleep(max(0.0, self._free_at.get(name, 0.0) - time.monotonic()))
        yield
        now = time.monotonic()
        with self._lock:
            self._free_at = {other: free for other, free in self._free_at.items() if free > now}
            self._free_at[name] = now + _SECONDS_BETWEEN_WRITES


_pace = _Pace()
