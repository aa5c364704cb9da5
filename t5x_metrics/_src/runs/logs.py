"""The logs in a run's folder: a set of writers for each collection, and going back to a step."""

import logging
import re
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, Protocol, Self

import jax
from etils import epath

from t5x_metrics._src.base.files import files_below, write_atomically
from t5x_metrics._src.base.json_lines import keep_rows, step_of
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.runs.aside import Aside
from t5x_metrics._src.runs.layout import (
    INFERENCE_EVAL,
    METRICS,
    SEQIO_METRICS,
    TRAIN,
    TRAINING_EVAL,
)
from t5x_metrics._src.writers import tensorboard
from t5x_metrics._src.writers.format import PLOTS
from t5x_metrics._src.writers.jsonl import JsonlWriter
from t5x_metrics._src.writers.multi import Lane, LanesWriter
from t5x_metrics._src.writers.tensorboard import TensorBoardWriter
from t5x_metrics._src.writers.terminal import TerminalWriter
from t5x_metrics._src.writers.writer import write_values

_logger = logging.getLogger(__name__)
_EXAMPLES = re.compile(r".+-(?P<step>\d{6,})\.jsonl")


class ScalarWriter(Protocol):
    """The one method of `Writer` that a run's writers must have."""

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None: ...


# Objects, and classes or functions that build one on a folder.
Writers = Sequence[ScalarWriter | Callable[[str], ScalarWriter]]


class RunLogs:
    """The writers of one run, whose values come in collections such as `training_eval/<task>`.

    A writer class is built once for each collection, on its folder. A writer object gets all
    collections, with the tags of each but `train` under its name.
    """

    def __init__(self, run_dir: epath.PathLike | None, writers: Writers | None) -> None:
        if writers is None:
            writers = [TerminalWriter(brief=True), TensorBoardWriter, JsonlWriter]
        self._run_dir = None if run_dir is None else to_path(run_dir)
        self._factories = [writer for writer in writers if callable(writer)]
        for factory in self._factories:
            if isinstance(factory, type) and issubclass(factory, TerminalWriter):
                raise TypeError("TerminalWriter takes no folder. Pass `TerminalWriter()`.")
        self._shared = [Lane(writer) for writer in writers if not callable(writer)]
        self._by_collection: dict[str, list[Lane]] = {}
        self._lock = threading.Lock()

    def write(self, collection: str, step: int, values: Mapping[str, Any]) -> None:
        with self._lock:
            own = LanesWriter(self._lanes_of(collection))
            write_values(own, step, values)
            tagged = values if collection == TRAIN else {collection: values}
            write_values(LanesWriter(self._shared), step, tagged)
            # Not waited for. A remote file shows nothing until it is flushed.
            for lane in self._lanes_of(collection):
                lane.flush_soon()

    def writer(self, collection: str) -> LanesWriter:
        """The writers of one collection's folder, for code that calls a writer itself."""
        with self._lock:
            return LanesWriter(self._lanes_of(collection))

    def training_writer(self) -> LanesWriter:
        """All the writers that get the training metrics."""
        with self._lock:
            return LanesWriter([*self._lanes_of(TRAIN), *self._shared])

    def flush(self) -> None:
        """Raises if the run's own folder still lacks something, as it does on a full disk."""
        with self._lock:
            self._all().flush()
            delays = [lane.delay for lanes in self._by_collection.values() for lane in lanes]
        for delay in filter(None, delays):
            raise OSError(f"The logs cannot be written: {delay}") from delay

    def note_failure(self, error: BaseException) -> None:
        self._all().note_failure(error)

    def close(self) -> None:
        self._all().close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if error is not None:
            self.note_failure(error)
        self.close()

    def _lanes_of(self, collection: str) -> list[Lane]:
        if self._run_dir is None or jax.process_index() != 0:
            return []
        if collection not in self._by_collection:
            folder = str(self._run_dir / collection)
            self._by_collection[collection] = [Lane(make(folder)) for make in self._factories]
        return self._by_collection[collection]

    def _all(self) -> LanesWriter:
        own = [lane for lanes in self._by_collection.values() for lane in lanes]
        return LanesWriter([*self._shared, *own])


def roll_back_run(
    run: epath.Path, *, last_logged: int, last_evaluated: int, aside: Aside | None
) -> None:
    """Removes the training logs and the evaluations after these steps."""
    roll_back(run / TRAIN, last_logged, aside)
    roll_back(run / TRAINING_EVAL, last_evaluated, aside)
    roll_back(run / INFERENCE_EVAL, last_evaluated, aside)


def roll_back(folder: epath.Path, step: int, aside: Aside | None = None) -> None:
    """Removes what was logged after `step` below `folder`: events, metrics and example rows.

    `aside` first gets a copy of each file that loses a step.
    """
    restarted = set()
    for path in list(files_below(folder)):
        if aside and _last_step(path) > step:
            aside.copy(path)
        if _is_events(path):
            content = path.read_bytes()
            kept = tensorboard.keep_events(content, lambda logged: logged <= step)
            if kept == content:
                continue
            if path.parent not in restarted:  # First, or a kill in between would lose it.
                tensorboard.announce_restart(path.parent, step)
                restarted.add(path.parent)
            # Even an emptied file stays: a running TensorBoard may not get past one that is gone.
            _rewrite_events(path, content, kept)
        elif _is_metrics(path):
            keep_rows(path, lambda logged: logged <= step)
        elif _last_step(path) > step:
            path.unlink()


def drop_steps(folder: epath.Path, steps: Collection[int]) -> None:
    """Removes from one collection's logs the steps that are about to be logged again."""
    for name in (METRICS, PLOTS):
        keep_rows(folder / name, lambda logged: logged not in steps)
    events = [path for path in files_below(folder) if _is_events(path)]
    has_dropped = False
    for path in events:
        content = path.read_bytes()
        kept = tensorboard.keep_events(content, lambda logged: logged not in steps)
        if kept != content:
            _rewrite_events(path, content, kept)
            has_dropped = True
    # A restart hides every later step, so it is announced only where none is left.
    if has_dropped and max(map(_last_step, events)) < min(steps):
        tensorboard.announce_restart(folder, min(steps) - 1)


def last_logged_step(run: epath.Path) -> int:
    """The latest step in any log, or -1."""
    folders = (run / name for name in (TRAIN, TRAINING_EVAL, INFERENCE_EVAL))
    return max((_last_step(file) for path in folders for file in files_below(path)), default=-1)


def warn_of_gaps(run: epath.Path, collection: str, step: int) -> None:
    """Takes the step that a checkpoint knows the collection to have been logged at."""
    for name, last in _ends_of_logs(run / collection):
        if last >= step:
            continue
        end = f"ends at step {last}" if last > 0 else "holds no step"
        _logger.warning(
            "%s %s, but the run had logged step %d. If the log was cut, stop the run and restore "
            "it from a copy, or move the later checkpoints away to log those steps again.",
            name,
            end,
            step,
        )


def _ends_of_logs(folder: epath.Path) -> Iterator[tuple[epath.Path, int]]:
    for log in (folder / METRICS, folder.with_name(folder.name + SEQIO_METRICS)):
        if log.exists():
            yield log, _last_step(log)
    if events := [path for path in files_below(folder) if _is_events(path)]:
        yield folder / f"{tensorboard.EVENTS}*", max(map(_last_step, events))


def _rewrite_events(path: epath.Path, content: bytes, kept: bytes) -> None:
    """`kept` also lacks what is no sound record, so a file that has such bytes is copied first."""
    if tensorboard.keep_events(content, lambda logged: True) != content:
        # TensorBoard would read a copy that has `tfevents` in its name.
        name = path.name.replace("tfevents", "events")
        write_atomically(path.with_name(f"{name}.damaged"), content)
    write_atomically(path, kept)


def _is_events(path: epath.Path) -> bool:
    return path.name.startswith(tensorboard.EVENTS)


def _is_metrics(path: epath.Path) -> bool:
    is_seqios = path.parent.name == INFERENCE_EVAL and path.name.endswith(SEQIO_METRICS)
    return is_seqios or path.name in (METRICS, PLOTS)


def _last_step(path: epath.Path) -> int:
    """-1 for a file that holds none, or is no log."""
    if _is_events(path):
        return tensorboard.last_step(path.read_bytes())
    if _is_metrics(path):
        steps = map(step_of, reversed(path.read_bytes().splitlines()))
        return next((step for step in steps if step is not None), -1)
    examples = _EXAMPLES.fullmatch(path.name)
    return int(examples["step"]) if examples and path.parent.name == INFERENCE_EVAL else -1
