"""Checkpoints: `<step>/state` by Orbax, a data position per process, and `progress.json`.

`progress.json` is written last and removed first, so a checkpoint is whole if it has one.
"""

import concurrent.futures
import math
from collections.abc import Mapping
from typing import Any

import jax
from etils import epath

from t5x_metrics._src.base.encoding import decode, encode
from t5x_metrics._src.base.files import write_atomically
from t5x_metrics._src.base.processes import gather
from t5x_metrics._src.base.same_arrays import check_same_arrays
from t5x_metrics._src.base.trees import PyTree, by_name
from t5x_metrics._src.runs.stamp import FORMAT_VERSION, check_format

_PROGRESS = "progress.json"


def saved_steps(directory: epath.Path) -> list[int]:
    whole = [folder for folder in _step_folders(directory) if (folder / _PROGRESS).exists()]
    return sorted(int(folder.name) for folder in whole)


def read_progress(checkpoint: epath.Path) -> dict[str, Any]:
    try:
        progress = decode((checkpoint / _PROGRESS).read_bytes())
    except ValueError as error:
        raise ValueError(
            f"{checkpoint / _PROGRESS} is damaged. Move {checkpoint} away to use the one before."
        ) from error
    check_format(progress, checkpoint)
    return progress


def read_variables(checkpoint: epath.Path) -> dict[str, PyTree]:
    """Returns the parameters and mutable collections as nested dicts on the host."""
    from t5x_metrics._src.runs.arrays import read_to_host

    stored = read_progress(checkpoint)["arrays"]
    names = [name for name in stored if name.split("/")[0] in ("params", "flax_mutables")]
    state = read_to_host(checkpoint, names)
    return {"params": state["params"], **state.get("flax_mutables", {})}


class Checkpoints:
    """Saves in the background, and keeps the latest `keep` and the best by one score.

    Args:
      directory: holds one folder a step.
      keep: how many of the latest to keep; `None` keeps all.
      score_name: which of a checkpoint's `scores` ranks it, lowest first.
    """

    def __init__(self, directory: epath.Path, keep: int | None, score_name: str | None) -> None:
        from t5x_metrics._src.runs.arrays import ArrayStore

        self._directory = directory
        self._keep = keep
        self._score_name = score_name
        self._arrays = ArrayStore()
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "Checkpoints")
        self._commit: concurrent.futures.Future[None] | None = None
        self._latest_step: int | None = None

    def find_latest(self, abstract: PyTree) -> dict[str, Any] | None:
        """Returns the latest checkpoint's progress, if it fits this state. Changes nothing."""
        steps = saved_steps(self._directory)
        if not steps:
            return None
        progress = read_progress(self._folder(steps[-1]))
        check_same_arrays(
            progress["arrays"],
            _describe(abstract),
            f"Cannot resume from {self._folder(steps[-1])}: the model or optimiser has changed. "
            "Restore its settings, or use a new MODEL_DIR.",
        )
        return progress

    def restore(self, step: int, abstract: PyTree) -> PyTree:
        """Reads the state straight into the shardings of `abstract`."""
        state = self._arrays.restore(self._folder(step), abstract)
        self._latest_step = step
        return state

    def data_position(self, step: int, shard: tuple[int, int]) -> Any:
        path = self._folder(step) / _position_file(shard)
        return decode(path.read_bytes()) if path.exists() else None

    def save(
        self,
        step: int,
        state: PyTree,
        progress: Mapping[str, Any],
        position: Any,
        shard: tuple[int, int],
    ) -> None:
        """Returns once the arrays are off the devices. For the latest step, only `progress`."""
        self.wait()
        header = {"format_version": FORMAT_VERSION, "step": step, "arrays": _describe(state)}
        content = encode(header | dict(progress))
        if step != self._latest_step:
            folder = self._folder(step)
            # Several processes may read one shard, and one of them writes its position.
            is_first_reader = gather(shard).index(shard) == jax.process_index()
            if is_first_reader and position is not None:
                write_atomically(folder / _position_file(shard), encode(position))
            self._arrays.start_saving(folder, state)
        self._latest_step = step
        self._commit = self._thread.submit(self._finish, step, content)

    def check(self) -> None:
        """Raises if a background save has failed."""
        if self._commit and self._commit.done():
            self.wait()

    def wait(self) -> None:
        commit = self._commit
        self._commit = None
        if commit and (error := commit.exception()):
            raise OSError(
                f"Saving {self._folder(self._latest_step)} failed: {error}. Earlier checkpoints "
                "are intact: remove the cause and start the run again."
            ) from error

    def remove_unfinished(self) -> None:
        for folder in _step_folders(self._directory):
            if not (folder / _PROGRESS).exists():
                folder.rmtree()

    def best(self) -> epath.Path | None:
        """On process 0, the earliest checkpoint with the lowest score. NaN does not rank."""
        if self._score_name is None or jax.process_index() != 0:
            return None
        ranked = []
        for step in saved_steps(self._directory):
            score = read_progress(self._folder(step))["scores"].get(self._score_name, math.nan)
            if not math.isnan(score):
                ranked.append((score, step))
        if not ranked:
            return None
        _, best_step = min(ranked)
        return self._folder(best_step)

    def _folder(self, step: int | None) -> epath.Path:
        return self._directory / str(step)

    def _finish(self, step: int, progress: bytes) -> None:
        self._arrays.wait()
        if jax.process_index() == 0:
            write_atomically(self._folder(step) / _PROGRESS, progress)
            for old in self._expired():
                (old / _PROGRESS).unlink()
                old.rmtree()

    def _expired(self) -> list[epath.Path]:
        if self._keep is None:
            return []
        older = [self._folder(step) for step in saved_steps(self._directory)[: -self._keep]]
        best = self.best() if older else None
        return [folder for folder in older if folder != best]


def _step_folders(directory: epath.Path) -> list[epath.Path]:
    if not directory.is_dir():
        return []
    return [folder for folder in directory.iterdir() if folder.name.isdigit()]


def _position_file(shard: tuple[int, int]) -> str:
    index, count = shard
    return f"data-{index}-of-{count}.json"


def _describe(state: PyTree) -> dict[str, str]:
    return {name: f"{x.dtype}{list(x.shape)}" for name, x in by_name(state).items()}
