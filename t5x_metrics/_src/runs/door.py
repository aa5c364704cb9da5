"""The one door to a folder: every job checks here that the folder is ours, and takes its lock.

A folder may hold anyone's files. Only those that have the names that a job writes must be ours.
"""

import contextlib
import dataclasses
import errno
import functools
import logging
import os
import threading
import time
import uuid
from collections.abc import Callable, Collection, Iterator

import filelock
from etils import epath

from t5x_metrics._src.base.files import files_below, is_local
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.base.processes import on_first_process
from t5x_metrics._src.base.watchdog import note_progress
from t5x_metrics._src.runs import results
from t5x_metrics._src.runs.config import ARGUMENTS, CONFIG
from t5x_metrics._src.runs.layout import (
    CHECKPOINTS,
    INFERENCE_EVAL,
    MODEL,
    STAMP,
    TRAIN,
    TRAINING_EVAL,
    is_training_run,
    read_stamp,
)

_logger = logging.getLogger(__name__)
_LOCK, _LEASE = ".lock", ".lease-"
_NO_FLOCK = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
RENEWAL_SECONDS, EXPIRY_SECONDS = 5.0, 60.0
Check = Callable[[], None]  # Raises if the lock has been lost.
_LOGS = (TRAIN, TRAINING_EVAL, INFERENCE_EVAL)
_OF_A_RUN = (STAMP, CHECKPOINTS, *_LOGS, MODEL, ARGUMENTS)
_MODEL_DIR, _OUTPUT_DIR = "`model_dir` (MODEL_DIR)", "`output_dir`"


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


@dataclasses.dataclass
class _OpenRun:
    check: Check
    is_training: bool


_open_runs: dict[str, _OpenRun] = {}  # Those of this process, by their real paths.


@contextlib.contextmanager
def on_all_processes(block: contextlib.AbstractContextManager[Check | None]) -> Iterator[Check]:
    """Process 0 enters it, and the others wait for that or fail with it."""
    checks: list[Check | None] = []
    with contextlib.ExitStack() as stack:
        on_first_process(lambda: checks.append(stack.enter_context(block)))
        yield next(filter(None, checks), lambda: None)


@contextlib.contextmanager
def reserve_run(folder: epath.Path) -> Iterator[Check]:
    """Holds a run's folder while its data is prepared, for an `open_run` inside this block."""
    with _holding_run(folder, [CONFIG]) as run:
        yield run.check


@contextlib.contextmanager
def open_run(folder: epath.Path, names: Collection[str]) -> Iterator[Check]:
    """`names` are the files that this run writes besides those of every run."""
    with contextlib.ExitStack() as stack:
        run = _open_runs.get(_real_path(folder))
        if run is None or run.is_training:
            run = stack.enter_context(_holding_run(folder, names))
        run.is_training = True
        stack.callback(setattr, run, "is_training", False)
        yield run.check


@contextlib.contextmanager
def open_results(folder: epath.Path, argument: str, names: Collection[str] = ()) -> Iterator[Check]:
    """For `eval`, `infer` and `score`. `argument` is what messages call the folder."""
    with _entering(folder, argument, lambda: check_results(folder, argument, names)) as check:
        yield check


def check_results(folder: epath.Path, argument: str, names: Collection[str]) -> None:
    _require_usable(folder, argument)
    if is_training_run(folder):
        raise ValueError(
            f"{folder} is a training run, which this command would overwrite. "
            f"Set {argument} to another folder, such as {folder / 'results'}."
        )
    _require_ours(folder, argument, [*results.NAMES, *names], results.written_in(folder))


@contextlib.contextmanager
def open_for_evaluator(folder: epath.Path, subject: results.Subject, step: int) -> Iterator[Check]:
    """For one call of an evaluator. It may add rows to a run, even to the one that calls it."""
    with contextlib.ExitStack() as stack:
        if run := _open_runs.get(_real_path(folder)):
            check = run.check
        else:
            entering = _entering(folder, _OUTPUT_DIR, lambda: check_for_evaluator(folder))
            check = stack.enter_context(entering)
        tasks = [key.partition("/")[2] for key in subject.data]
        replaced = functools.partial(results.files_at, folder, tasks, [step])
        if run or is_training_run(folder):
            stack.enter_context(results.keeping(folder, replaced()))
        else:
            stack.enter_context(results.writing(folder, subject, None, replaced))
        yield check


def check_for_evaluator(folder: epath.Path) -> None:
    _require_usable(folder, _OUTPUT_DIR)
    if not is_training_run(folder):
        written = results.written_in(folder)
        names = [results.RECORD] if results.unmarked_rows(folder) else results.EVALUATOR_NAMES
        _require_ours(folder, _OUTPUT_DIR, names, written)


@contextlib.contextmanager
def _holding_run(folder: epath.Path, names: Collection[str]) -> Iterator[_OpenRun]:
    with _entering(folder, _MODEL_DIR, lambda: _check_run(folder, names)) as check:
        key = _real_path(folder)
        _open_runs[key] = _OpenRun(check, is_training=False)
        try:
            yield _open_runs[key]
        finally:
            del _open_runs[key]


def _check_run(folder: epath.Path, names: Collection[str]) -> None:
    _require_usable(folder, _MODEL_DIR)
    if is_training_run(folder):
        read_stamp(folder)  # It refuses a newer format.
    else:
        _require_ours(folder, _MODEL_DIR, [*_OF_A_RUN, *names], (), "a t5x_metrics training run")


@contextlib.contextmanager
def _entering(folder: epath.Path, argument: str, inspect: Check) -> Iterator[Check]:
    inspect()  # So that another's folder gets not even a lock.
    with contextlib.ExitStack() as stack:
        try:
            check = stack.enter_context(locked(folder))
        except Busy:
            job = "run is training in" if is_training_run(folder) else "command is writing"
            raise RuntimeError(
                f"Another {job} {folder}. Stop it, or set {argument} to another folder."
            ) from None
        inspect()  # The job that had the lock may have made it something else.
        yield check


def _require_usable(folder: epath.Path, argument: str) -> None:
    if folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. {argument} must be a folder.")
    path = to_path(_real_path(folder))
    for part in (path, *path.parents):
        if part.name in (*_LOGS, MODEL) and is_training_run(part.parent):
            raise ValueError(
                f"{part} belongs to the run in {part.parent}, which rewrites it. "
                f"Set {argument} to another folder, such as {part.parent / 'results'}."
            )


def _require_ours(
    folder: epath.Path,
    argument: str,
    names: Collection[str],
    written: Collection[str],
    writer: str = "t5x_metrics",
) -> None:
    for name in names:
        if name not in written and any(files_below(folder / name)):
            raise ValueError(
                f"{folder} holds `{name}` from something other than {writer}, which this job "
                f"would overwrite. Move it away, or set {argument} to another folder."
            )


def _real_path(folder: epath.Path) -> str:
    return os.path.realpath(folder) if is_local(folder) else os.fspath(folder)
