"""The logs in a run's folder: a set of writers for each collection."""

import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, Self

import jax
from etils import epath

from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.runs.layout import TRAIN
from t5x_metrics._src.writers.jsonl import JsonlWriter
from t5x_metrics._src.writers.multi import Lane, LanesWriter
from t5x_metrics._src.writers.tensorboard import TensorBoardWriter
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
