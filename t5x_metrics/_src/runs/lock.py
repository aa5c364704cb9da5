"""Lets one job at a time write to a folder, on a disk or in a bucket."""

import contextlib
import errno
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator

import filelock
from etils import epath

from t5x_metrics._src.base.files import is_local
from t5x_metrics._src.base.watchdog import note_progress

_logger = logging.getLogger(__name__)
_LOCK, _LEASE = ".lock", ".lease-"
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
RENEWAL_SECONDS, EXPIRY_SECONDS = 5.0, 60.0
Check = Callable[[], None]  # Raises if the lock has been lost.


class Busy(Exception):
    """Another job has the folder."""


@contextlib.contextmanager
def locked(folder: epath.Path) -> Iterator[Check]:
    """It leaves nothing behind: no file, nor the folder if it made that and nothing was written."""
    folder = folder.resolve()  # The job may change its working folder.
    with contextlib.ExitStack() as stack:
        if is_local(folder) and not folder.exists():
            folder.mkdir(parents=True, exist_ok=True)
            stack.callback(_remove, os.rmdir, folder)
        if is_local(folder) and stack.enter_context(_flock(folder / _LOCK)):
            yield lambda: None
        else:
            yield stack.enter_context(_lease(folder))


@contextlib.contextmanager
def _flock(path: epath.Path) -> Iterator[bool]:
    """The system releases it however the process ends. Yields whether the file system has it."""
    is_new = not path.exists()
    # filelock's own fallback outlives a job that was killed on another machine.
    lock = filelock.FileLock(os.fspath(path), blocking=False, fallback_to_soft=False)
    try:
        lock.acquire()
    except filelock.Timeout:
        raise Busy from None
    except OSError as error:
        if error.errno not in _NO_FLOCK:
            raise
    try:
        yield lock.is_locked
    finally:
        if is_new:  # Before the release. filelock does not take a file that has lost its name.
            _remove(os.unlink, path)
        lock.release()


@contextlib.contextmanager
def _lease(folder: epath.Path) -> Iterator[Check]:
    """Each job writes a file of its own, and the one that has the folder keeps changing it.

    That needs no atomic operation, and no agreement between clocks.
    """
    own = folder / f"{_LEASE}{uuid.uuid4().hex}"
    released, lost = threading.Event(), threading.Event()

    def renew() -> None:
        while not released.wait(RENEWAL_SECONDS):
            with contextlib.suppress(Exception):  # A bucket that is out of reach may come back.
                if not own.exists():
                    lost.set()
                    return
                own.write_bytes(uuid.uuid4().hex.encode())

    def check() -> None:
        if lost.is_set():
            raise RuntimeError(
                f"Another job has taken over {folder}, since this one gave no sign of life for "
                f"{EXPIRY_SECONDS:g} seconds. Let that job end before you start this one again."
            )

    _wait_out(_leases_in(folder))
    with contextlib.ExitStack() as stack:
        own.write_bytes(b"")
        stack.callback(_remove, lambda path: path.unlink(), own)
        rivals = [path for path in _leases_in(folder) if path.name != own.name]
        if any(rival.name < own.name for rival in rivals):  # They started at the same moment.
            raise Busy
        _wait_out(rivals)
        renewing = threading.Thread(target=renew, name="Lease", daemon=True)
        renewing.start()
        stack.callback(renewing.join)
        stack.callback(released.set)
        yield check


def _leases_in(folder: epath.Path) -> list[epath.Path]:
    paths = folder.iterdir() if folder.is_dir() else []
    return [path for path in paths if path.name.startswith(_LEASE)]


def _wait_out(leases: list[epath.Path]) -> None:
    """Returns when they are gone or have expired, and raises as soon as one is renewed."""
    if not (first := _contents(leases)):
        return
    _logger.info("Waiting up to %g seconds to see if another job has the folder.", EXPIRY_SECONDS)
    deadline = time.monotonic() + EXPIRY_SECONDS
    while time.monotonic() < deadline:
        time.sleep(RENEWAL_SECONDS / 5)
        note_progress()
        if not (now := _contents(leases)):
            return
        if not now.items() <= first.items():
            raise Busy
    for lease in leases:
        with contextlib.suppress(FileNotFoundError):
            lease.unlink()


def _contents(leases: list[epath.Path]) -> dict[str, bytes]:
    found = {}
    for lease in leases:
        with contextlib.suppress(FileNotFoundError):
            found[lease.name] = lease.read_bytes()
    return found


def _remove(how: Callable[[epath.Path], None], path: epath.Path) -> None:
    """What stays does no harm, and a failure here must not hide the job's own."""
    with contextlib.suppress(Exception):
        how(path)
