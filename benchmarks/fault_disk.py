"""Disks that fill and empty again, for `faults.py`."""

import contextlib
import os
import resource
import subprocess

_PAGE = 4096


class SmallDisk:
    """A tmpfs, which a file of zeros really fills."""

    description = "a tmpfs that is filled"

    def __init__(self, folder):
        self._filler = folder / "filler"

    def fill(self, pid, draw):
        """Leaves no room, or a little, so that a write fails at its start or in its middle."""
        with open(self._filler, "wb", buffering=0) as filler:
            with contextlib.suppress(OSError):
                while True:
                    filler.write(bytes(2**20))
            room = draw.choice([0, 0, 1, 3, 10]) * _PAGE
            filler.truncate(max(0, filler.tell() - room))

    def empty(self, pid):
        self._filler.unlink()


class SizeLimit:
    """Stands in for a full disk: the process's files cannot grow beyond a size."""

    description = "a limit on the size of files, in place of a full disk"

    def fill(self, pid, draw):
        self._set(pid, draw.choice([0, draw.randrange(20_000)]))

    def empty(self, pid):
        self._set(pid, resource.RLIM_INFINITY)

    def _set(self, pid, size):
        with contextlib.suppress(ProcessLookupError):
            resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


@contextlib.contextmanager
def disk_at(folder, kind):
    folder.mkdir()
    if kind == "limit":
        yield SizeLimit()
        return
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=24m", "tmpfs", folder]).returncode:
        raise SystemExit("Mounting a tmpfs needs root. Without it, pass --disk=limit.")
    try:
        yield SmallDisk(folder)
    finally:
        subprocess.run(["umount", os.fspath(folder)], check=True)
