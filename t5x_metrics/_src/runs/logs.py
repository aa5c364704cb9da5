"""The logs in a run's folder: writing them, and rolling them back."""

import contextlib
import re
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

import jax
from etils import epath

from t5x_metrics._src.base.json_lines import keep_rows
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.runs.layout import INFERENCE_EVAL, METRICS, TRAIN, TRAINING_EVAL
from t5x_metrics._src.writers.jsonl import JsonlWriter
from t5x_metrics._src.writers.multi import Lane, MultiWriter
from t5x_metrics._src.writers.tensorboard import TensorBoardWriter, drop_events_after
from t5x_metrics._src.writers.terminal import TerminalWriter
from t5x_metrics._src.writers.writer import write_values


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
            own = MultiWriter(self._lanes_of(collection))
            write_values(own, step, values)
            tagged = values if collection == TRAIN else {collection: values}
            write_values(MultiWriter(self._shared), step, tagged)
            # Not waited for. A remote file shows nothing until it is flushed.
            for lane in self._lanes_of(collection):
                lane.submit("flush")

    def writer(self, collection: str) -> MultiWriter:
        """The writers of one collection's folder, for code that calls a writer itself."""
        with self._lock:
            return MultiWriter(self._lanes_of(collection))

    def flush(self) -> None:
        with self._lock:
            self._all().flush()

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

    def _all(self) -> MultiWriter:
        own = [lane for lanes in self._by_collection.values() for lane in lanes]
        return MultiWriter([*self._shared, *own])


def roll_back_run(run: epath.Path, *, last_logged: int, last_evaluated: int) -> None:
    """Removes the training logs and the evaluations after these steps."""
    roll_back(run / TRAIN, last_logged)
    roll_back(run / TRAINING_EVAL, last_evaluated)
    roll_back(run / INFERENCE_EVAL, last_evaluated)


def roll_back(folder: epath.Path, step: int) -> None:
    """Removes what was logged after `step` below `folder`: events, metrics and seqio's files."""
    with contextlib.suppress(FileNotFoundError):
        for path in list(folder.iterdir()):
            examples = re.fullmatch(r".+-(\d{6,})\.jsonl", path.name)
            if path.is_dir():
                roll_back(path, step)
            elif path.name.startswith("events.out.tfevents."):
                drop_events_after(path, step)
            elif path.name.endswith(METRICS):
                keep_rows(path, lambda logged: logged <= step)
            elif examples and int(examples[1]) > step:
                path.unlink()
