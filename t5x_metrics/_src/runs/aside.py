"""Keeps what a command would otherwise destroy, under `aside/` in the same folder."""

import contextlib
import itertools
import os
import shutil

from etils import epath

from t5x_metrics._src.base.files import files_below, is_local, write_atomically
from t5x_metrics._src.runs.layout import ASIDE


class Aside:
    """One numbered folder, such as `aside/1`, in which each path keeps its place.

    Attributes:
      folder: exists once something is in it.
    """

    def __init__(self, root: epath.Path) -> None:
        self._root = root
        numbered = (root / ASIDE / str(number) for number in itertools.count(1))
        self.folder = next(folder for folder in numbered if not folder.exists())

    def copy(self, path: epath.Path) -> None:
        """Takes a file or a folder, which need not exist."""
        for file in files_below(path):
            write_atomically(self.place_of(file), file.read_bytes())

    def move(self, path: epath.Path) -> None:
        """Takes a file or a folder, which need not exist."""
        if not path.exists():
            return
        if is_local(path):
            self.place_of(path).parent.mkdir(parents=True, exist_ok=True)
            # It copies if it must: `checkpoints` may be a link to another disk.
            shutil.move(os.fspath(path), os.fspath(self.place_of(path)))
            return
        files = list(files_below(path))
        for file in files:  # A bucket has no folders to rename.
            file.copy(self.place_of(file))
        for file in files:
            file.unlink()

    def discard(self) -> None:
        """Removes copies that turned out not to be needed."""
        self.folder.rmtree()
        if is_local(self.folder):
            with contextlib.suppress(OSError):  # It has other numbers.
                os.rmdir(self.folder.parent)

    def place_of(self, path: epath.Path) -> epath.Path:
        return self.folder / os.fspath(path.relative_to(self._root))
