"""Saves checkpoints in the background, and removes those that are no longer wanted."""

import concurrent.futures
import json
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from etils import epath

from t5x_metrics._src.base.encoding import Arrays, encode, to_json
from t5x_metrics._src.base.files import write_atomically
from t5x_metrics._src.base.processes import gather
from t5x_metrics._src.base.trees import PyTree
from t5x_metrics._src.runs import checksums
from t5x_metrics._src.runs.aside import Aside
from t5x_metrics._src.runs.checkpoints import describe, position_file, saved_steps, step_folders
from t5x_metrics._src.runs.checksums import Checksums, DamagedCheckpoint
from t5x_metrics._src.runs.layout import STATE
from t5x_metrics._src.runs.named_steps import best_between_breaks
from t5x_metrics._src.runs.progress_file import PROGRESS, read_header, write_progress
from t5x_metrics._src.runs.stamp import FORMAT_VERSION

_logger = logging.getLogger(__name__)


class CheckpointWriter:
    """Keeps the latest `keep` checkpoints, and the best by one score. Every process has one.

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
        self._arrays = ArrayStore(directory)
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "Checkpoints")
        self._commit: concurrent.futures.Future[None] | None = None
        self._latest_step: int | None = None
        self._breaks: list[int] = []

    def continue_from(self, step: int, breaks: Sequence[int] = ()) -> None:
        """Takes the step that the run was restored from.

        Scores after one of the `breaks` do not compare with those up to it, so the best on each
        side is kept.
        """
        self._latest_step = step
        self._breaks = sorted(breaks)

    def start(self, step: int, state: PyTree, position: Any, shard: tuple[int, int]) -> None:
        """Returns once the arrays are off the devices. The latest step's are not saved again."""
        self.wait()
        if step == self._latest_step:
            return
        folder = self._folder(step)
        # Several processes may read one shard, and one of them writes its position.
        is_first_reader = gather(shard).index(shard) == jax.process_index()
        try:
            if is_first_reader and position is not None:
                write_atomically(folder / position_file(shard), encode(position))
            self._arrays.start_saving(folder, state)
        except OSError as error:
            raise _failure(folder, error) from error

    def commit(
        self, step: int, state: PyTree, progress: Mapping[str, Any], flush_logs: Callable[[], None]
    ) -> None:
        """Makes the checkpoint count, in the background, once its arrays and the logs are written.

        It must never be ahead of the logs, which a resume could not write again.
        """
        header = {"format_version": FORMAT_VERSION, "step": step, "arrays": describe(state)}
        header["score_breaks"] = self._breaks
        large_arrays: Arrays = {}
        fields = to_json(header | dict(progress), large_arrays)
        is_new = step != self._latest_step
        self._latest_step = step

        def finish() -> None:
            self._arrays.wait()
            flush_logs()
            self._finish(step, fields, large_arrays, is_new)

        self._commit = self._thread.submit(finish)

    def check(self) -> None:
        """Raises if a background save has failed."""
        if self._commit and self._commit.done():
            self.wait()

    def wait(self) -> None:
        commit = self._commit
        self._commit = None
        if commit and (error := commit.exception()):
            folder = self._folder(self._latest_step)
            self._latest_step = None  # Its arrays may be missing.
            raise _failure(folder, error) from error

    def remove_unfinished(self) -> None:
        for folder in step_folders(self._directory):
            if not (folder / PROGRESS).exists():
                folder.rmtree()

    def best(self) -> epath.Path | None:
        """On process 0, the best checkpoint since the last break."""
        return self._best_between_breaks().get(len(self._breaks))

    def _best_between_breaks(self) -> dict[int, epath.Path]:
        """By the number of breaks before it, the earliest with the lowest score but NaN."""
        if self._score_name is None or jax.process_index() != 0:
            return {}
        scores = {step: self._scores(step) for step in saved_steps(self._directory)}
        best = best_between_breaks(scores, self._score_name, self._breaks)
        return {stretch: self._folder(step) for stretch, step in best.items()}

    def _scores(self, step: int) -> dict[str, float]:
        folder = self._folder(step)
        try:
            return read_header(folder)["scores"]
        except DamagedCheckpoint as damage:  # It may be the best, so it must not expire.
            aside = Aside(self._directory.parent)
            aside.move(folder)
            place = aside.place_of(folder)
            _logger.warning("%s. It cannot be ranked, and is now %s.", damage, place)
            return {}

    def _folder(self, step: int | None) -> epath.Path:
        return self._directory / str(step)

    def _finish(self, step: int, fields: dict[str, Any], arrays: Arrays, is_new: bool) -> None:
        folder = self._folder(step)
        if is_new:
            of_arrays = self._checksums_of_arrays(folder)
        if jax.process_index() != 0:
            return
        if not is_new:
            of_arrays = _stored_checksums_of_arrays(folder)
        positions = [path.name for path in folder.iterdir() if path.name.startswith("data-")]
        write_progress(folder, fields, arrays, checksums.compute(folder, positions) | of_arrays)
        for old in self._expired():
            (old / PROGRESS).unlink()
            old.rmtree()

    def _checksums_of_arrays(self, folder: epath.Path) -> Checksums:
        """Process 0 gets them all. They pass through files, as this is not the training thread."""
        own_names = filter(checksums.is_own_share, checksums.names_below(folder, STATE))
        found = checksums.compute(folder, own_names)
        shares = [folder / f"checksums-{index}.json" for index in range(jax.process_count())]
        if jax.process_index() != 0:
            write_atomically(shares[jax.process_index()], json.dumps(found).encode())
        self._arrays.wait_for_all_processes()
        if jax.process_index() == 0:
            for share in shares[1:]:
                found |= json.loads(share.read_bytes())
                share.unlink()
        return found

    def _expired(self) -> list[epath.Path]:
        if self._keep is None or len(saved_steps(self._directory)) <= self._keep:
            return []
        best = self._best_between_breaks().values()
        older = [self._folder(step) for step in saved_steps(self._directory)[: -self._keep]]
        return [folder for folder in older if folder not in best]


def _stored_checksums_of_arrays(folder: epath.Path) -> Checksums:
    stored = read_header(folder).get("checksums")
    if stored is None:  # Release 0.1 stored none.
        return checksums.compute(folder, checksums.names_below(folder, STATE))
    return checksums.of_arrays(stored)


def _failure(folder: epath.Path, error: BaseException) -> OSError:
    return OSError(
        f"Saving {folder} failed: {error}. Earlier checkpoints are intact: remove the cause and "
        "start the run again."
    )
