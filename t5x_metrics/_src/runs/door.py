"""The one door to a folder: every job checks here that the folder is ours, and locks it.

A folder may hold anyone's files. Only those that have the names that a job writes must be ours.
"""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Collection, Iterator

from etils import epath

from t5x_metrics._src.base.files import files_below, is_local
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.base.processes import on_first_process
from t5x_metrics._src.runs import results
from t5x_metrics._src.runs.config import ARGUMENTS, CONFIG
from t5x_metrics._src.runs.layout import (
    CHECKPOINTS,
    INFERENCE_EVAL,
    MODEL,
    TRAIN,
    TRAINING_EVAL,
)
from t5x_metrics._src.runs.lock import Busy, Check, locked
from t5x_metrics._src.runs.stamp import STAMP, is_training_run, read_stamp

_LOGS = (TRAIN, TRAINING_EVAL, INFERENCE_EVAL)
_OF_A_RUN = (STAMP, CHECKPOINTS, *_LOGS, MODEL, ARGUMENTS)
_MODEL_DIR, _OUTPUT_DIR = "`model_dir` (MODEL_DIR)", "`output_dir`"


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
