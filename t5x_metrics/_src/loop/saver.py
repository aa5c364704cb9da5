"""Saves a run into its folder, and restores it from there."""

import contextlib
import logging
from collections.abc import Hashable, Iterator

import jax
from etils import epath

from t5x_metrics._src.base.processes import on_first_process
from t5x_metrics._src.loop.feed import Feed
from t5x_metrics._src.loop.keep_best import BestBy
from t5x_metrics._src.loop.learner import Learner
from t5x_metrics._src.loop.progress import Progress
from t5x_metrics._src.loop.reporter import Reporter
from t5x_metrics._src.runs import folder as run_folder
from t5x_metrics._src.runs.checkpoints import Checkpoints
from t5x_metrics._src.runs.layout import TRAIN
from t5x_metrics._src.runs.logs import roll_back_run
from t5x_metrics._src.step.non_finite import name_non_finite

_logger = logging.getLogger(__name__)


class Saver:
    """Keeps a run's state, progress and data position in checkpoints. Every process calls it."""

    def __init__(
        self,
        folder: epath.Path,
        keep: int | None,
        best: BestBy | None,
        learner: Learner,
        progress: Progress,
        feed: Feed,
        reporter: Reporter,
    ) -> None:
        self._folder = folder
        self._best = best
        self._learner = learner
        self._progress = progress
        self._feed = feed
        self._reporter = reporter
        score_name = best.name if best else None
        self._checkpoints = Checkpoints(folder / run_folder.CHECKPOINTS, keep, score_name)
        self._settled: Hashable = None  # The latest point that was saved, or is not to be.

    @contextlib.contextmanager
    def claim(self) -> Iterator[None]:
        """Holds the folder against other runs."""
        with contextlib.ExitStack() as stack:
            on_first_process(lambda: stack.enter_context(run_folder.claim(self._folder)))
            yield

    def restore(self, train_steps: int) -> bool:
        """Goes back to the latest checkpoint, if there is one. It changes nothing on disk."""
        abstract = self._learner.states.abstract
        saved = on_first_process(lambda: self._checkpoints.find_latest(abstract))
        if saved is None:
            return False
        self._learner.state = self._checkpoints.restore(saved["step"], abstract)
        self._progress.set_state(saved)
        self._settled = self._progress.point
        status = self._progress.status
        if status.stopped_by:
            _logger.info("To train on, use a new MODEL_DIR that starts from this checkpoint.")
        elif status.step >= train_steps:
            _logger.info("The run is at step %d already. Raise TRAIN_STEPS to go on.", status.step)
        else:
            _logger.info("Resuming from step %d.", status.step)
            self._resume_data(status.step, saved["data_shards"])
        return True

    def prepare_new_run(self) -> None:
        """Writes the run's files, and removes what a run that was never saved has left."""

        def prepare() -> None:
            if (self._folder / TRAIN).exists():
                _logger.warning("%s has no checkpoint, so its run starts over.", self._folder)
            run_folder.write_files(self._folder, resumed_at=None)
            self._checkpoints.remove_unfinished()
            roll_back_run(self._folder, last_logged=-1, last_evaluated=-1)

        on_first_process(prepare)

    def prepare_resumed_run(self, *, will_train: bool, will_evaluate_first: bool) -> None:
        """Writes the run's files, and removes what came after the restored checkpoint."""
        step = self._progress.status.step
        last_evaluated = step - 1 if will_evaluate_first else step

        def prepare() -> None:
            if will_train:  # Else the config would be one that never ran.
                run_folder.write_files(self._folder, resumed_at=step)
            self._checkpoints.remove_unfinished()
            roll_back_run(self._folder, last_logged=step, last_evaluated=last_evaluated)

        on_first_process(prepare)

    def save(self) -> None:
        """Starts to save in the background, unless nothing has happened since the last call."""
        if self._settled == self._progress.point:
            return
        self._settled = self._progress.point
        status = self._progress.status
        state = self._learner.state
        with self._progress.window.paused("checkpoint"):
            if name := name_non_finite(state):
                _logger.warning(
                    "Step %d is not saved, because %s is not finite.", status.step, name
                )
                return
            # A checkpoint must never be ahead of the logs, which a resume cannot write again.
            self._reporter.flush()
            if self._best and self._best.ranks_by_training:
                status.scores |= self._best.scores(status.step, self._reporter.latest)
            shard = self._feed.shard_of_position(self._learner.partitioner.data_shard)
            _, num_shards = shard
            saved = self._progress.get_state()
            saved["data_shards"] = num_shards
            self._checkpoints.save(status.step, state, saved, self._feed.get_position(), shard)

    def save_after_failure(self) -> None:
        """Saves what it can, where no other process would have to join in."""
        if jax.process_count() == 1 and self._progress.status.step > 0:
            with contextlib.suppress(Exception):
                self.save()

    def pass_over(self) -> None:
        """Keeps the run from being saved as it stands now."""
        self._settled = self._progress.point

    def check(self) -> None:
        """Raises if a background save has failed."""
        self._checkpoints.check()

    def wait(self) -> None:
        self._checkpoints.wait()

    def name_the_best(self) -> None:
        if self._best and (checkpoint := self._checkpoints.best()):
            _logger.info("The best checkpoint by %s is %s.", self._best.name, checkpoint)

    def _resume_data(self, step: int, num_shards_then: int) -> None:
        shard = self._feed.shard_of_position(self._learner.partitioner.data_shard)
        _, num_shards = shard
        if num_shards != num_shards_then:
            _logger.warning(
                "The data was read in %d shard(s) and now is in %d, so from here its order "
                "differs from that of an unbroken run.",
                num_shards_then,
                num_shards,
            )
        self._feed.resume(step, self._checkpoints.data_position(step, shard))
