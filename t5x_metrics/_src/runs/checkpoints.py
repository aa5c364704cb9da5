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
    folders = directory.iterdir() if directory.is_dir() else []
    return sorted(int(f.name) for f in folders if f.name.isdigit() and (f / _PROGRESS).exists())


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
        self.latest_step: int | None = None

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
        self.latest_step = step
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
        stamp = {"format_version": FORMAT_VERSION, "step": step, "arrays": _describe(state)}
        content = encode({**stamp, **progress})
        if step != self.latest_step:
            folder = self._folder(step)
            # Several processes may read one shard, and one of them writes its position.
            if gather(shard).index(shard) == jax.process_index() and position is not None:
                write_atomically(folder / _position_file(shard), encode(position))
            self._arrays.start_saving(folder, state)
        self.latest_step = step
        self._commit = self._thread.submit(self._finish, step, content)

    def check(self) -> None:
        """Raises if a background save has failed."""
        if self._commit and self._commit.done():
            self.wait()

    def wait(self) -> None:
        commit, self._commit = self._commit, None
        if commit and (error := commit.exception()):
            raise OSError(
                f"Saving {self._folder(self.latest_step)} failed: {error}. Earlier checkpoints "
                "are intact: remove the cause and start the run again."
            ) from error

    def remove_unfinished(self) -> None:
        whole = set(map(self._folder, saved_steps(self._directory)))
        for folder in self._directory.iterdir() if self._directory.is_dir() else []:
            if folder.name.isdigit() and folder not in whole:
                folder.rmtree()

    def _folder(self, step: int | None) -> epath.Path:
        return self._directory / str(step)

    def _finish(self, step: int, progress: bytes) -> None:
        self._arrays.wait()
        if jax.process_index() == 0:
            write_atomically(self._folder(step) / _PROGRESS, progress)
            for old in self._expired():
                (old / _PROGRESS).unlink()
                old.rmtree()

    def best(self) -> epath.Path | None:
        if self._score_name is None or jax.process_index() != 0:
            return None
        folders = map(self._folder, saved_steps(self._directory))
        scores = {f: read_progress(f)["scores"].get(self._score_name, math.nan) for f in folders}
        ranked = [folder for folder, score in scores.items() if not math.isnan(score)]
        return min(ranked, key=scores.__getitem__, default=None)

    def _expired(self) -> set[epath.Path]:
        older = saved_steps(self._directory)[: -self._keep] if self._keep else []
        return set(map(self._folder, older)) - {self.best()} if older else set()


def _position_file(shard: tuple[int, int]) -> str:
    return f"data-{shard[0]}-of-{shard[1]}.json"


def _describe(state: PyTree) -> dict[str, str]:
    return {name: f"{x.dtype}{list(x.shape)}" for name, x in by_name(state).items()}
