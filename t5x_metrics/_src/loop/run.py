"""The training loop: what happens at which step, and how a run is saved and resumed."""

import contextlib
import dataclasses
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import clu.values
import jax
from etils import epath

from t5x_metrics._src.base.console import progress
from t5x_metrics._src.base.interrupts import Interrupted, Interrupts
from t5x_metrics._src.base.processes import on_first_process
from t5x_metrics._src.loop.actions import ActionMode, require_watched
from t5x_metrics._src.loop.evaluations import Evaluations, by_collection
from t5x_metrics._src.loop.feed import Feed
from t5x_metrics._src.loop.hooks import Hooks
from t5x_metrics._src.loop.keep_best import BestBy
from t5x_metrics._src.loop.reporter import Reporter
from t5x_metrics._src.loop.trainer import Trainer
from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.runs import folder as run_folder
from t5x_metrics._src.runs.checkpoints import Checkpoints
from t5x_metrics._src.runs.layout import INFERENCE_EVAL, TRAIN, TRAINING_EVAL
from t5x_metrics._src.runs.logs import RunLogs, roll_back
from t5x_metrics._src.step.non_finite import name_non_finite
from t5x_metrics._src.step.state import TrainState

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class TrainResult:
    """How a run ended.

    Attributes:
      train_state: the final state.
      metrics: the latest values that this call logged, by collection: `train`,
        `training_eval/<task>` and, on process 0, `inference_eval/<task>`.
      stopped_by: the class name of the hook that ended the run, if one did.
      diverged: whether the parameters ended non-finite, or a hook stopped the run for NaNs.

    >>> TrainResult(TrainState(7, {}), {}, stopped_by="EarlyStoppingAction").diverged
    False
    """

    train_state: TrainState
    metrics: dict[str, Summary]
    stopped_by: str | None = None
    diverged: bool = False


@dataclasses.dataclass(frozen=True)
class Schedule:
    train_steps: int
    stats_period: int
    eval_period: int | None
    checkpoint_period: int | None
    eval_at_start: bool

    def is_due(self, period: int | None, step: int) -> bool:
        return step == self.train_steps or bool(step and period and step % period == 0)


@dataclasses.dataclass
class Run:
    trainer: Trainer
    schedule: Schedule
    hooks: Hooks
    evaluations: Evaluations
    best: BestBy | None
    folder: epath.Path | None
    keep_checkpoints: int | None
    writers: Sequence[Any] | None
    feed: Feed

    def __post_init__(self) -> None:
        self._logs = RunLogs(self.folder, self.writers)
        self._reporter = Reporter(self._logs)
        self._interrupts = Interrupts()
        self._checkpoints: Checkpoints | None = None
        self._step = 0
        self._evaluated_step: int | None = None
        self._stopped_by: str | None = None
        self._scores: dict[int, dict[str, float]] = {}  # Of the latest step that has any.
        self._unsaved = True

    def execute(self, variables: Any, hparams: Mapping[str, Any]) -> TrainResult:
        self.trainer._trace(self.feed.peek(), self.hooks.skips_non_finite)
        self._window = self.trainer._window
        self._check_watched_names()
        self.feed.check(self.trainer.partitioner.data_shard, will_save=self.folder is not None)
        with contextlib.ExitStack() as stack:
            self._open(stack, variables)
            stack.enter_context(self._interrupts)
            stack.push(self._close)
            self._logs.write(TRAIN, 0, {k: clu.values.HyperParam(v) for k, v in hparams.items()})
            try:
                self._loop()
            except Interrupted:
                self._save()
                _logger.warning("Interrupted at step %d. The same command resumes.", self._step)
                raise
            except Exception:
                if jax.process_count() == 1 and self._step:  # Others may not join in a save.
                    with contextlib.suppress(Exception):
                        self._save()
                raise
        if self.writers is None or self.writers:
            self._reporter.print_results()
        if self.best and self._checkpoints and (best := self._checkpoints.best()):
            _logger.info("The best checkpoint by %s is %s.", self.best.name, best)
        state = self.trainer.train_state
        for_nans = self.hooks.watches_for_nans(self._stopped_by)
        diverged = for_nans or name_non_finite(state) is not None
        metrics = {name: summary for name, (_, summary) in self._reporter.latest.items()}
        return TrainResult(state, metrics, self._stopped_by, diverged)

    @property
    def _has_steps_left(self) -> bool:
        return self._step < self.schedule.train_steps and not self._stopped_by

    def _check_watched_names(self) -> None:
        """Checks all that can be known without compiling. Inference metrics cannot."""
        abstract, tasks = self.trainer._states.abstract, self.evaluations.tasks
        tags: dict[str, list[str]] = {}
        if self.best or self.hooks.uses(ActionMode.TRAIN):
            tags[TRAIN] = self._window.tags()
            self.hooks.check(ActionMode.TRAIN, tags)
        if self.best or self.hooks.uses(ActionMode.TRAIN_EVAL):
            losses = {
                t: self.evaluations.loss_tags(abstract, t) for t in tasks[ActionMode.TRAIN_EVAL]
            }
            self.hooks.check(ActionMode.TRAIN_EVAL, losses)
            tags |= {f"{TRAINING_EVAL}/{task}": found for task, found in losses.items()}
        self.hooks.check(ActionMode.INFER_EVAL, dict.fromkeys(tasks[ActionMode.INFER_EVAL]))
        if self.best and all(collection in tags for collection in self.best.collections):
            require_watched(
                "`keep_best`", "metric", self.best.metric, tags[self.best.collections[0]]
            )

    def _open(self, stack: contextlib.ExitStack, variables: Any) -> None:
        """Creates or restores the state. The folder is changed last, when nothing can refuse."""
        folder, saved = self.folder, None
        if folder is not None:
            on_first_process(lambda: stack.enter_context(run_folder.claim(folder)))
            checkpoints = self._checkpoints = Checkpoints(
                folder / run_folder.CHECKPOINTS,
                self.keep_checkpoints,
                self.best.name if self.best else None,
            )
            saved = on_first_process(lambda: checkpoints.find_latest(self.trainer._states.abstract))
        if saved is None:
            self.trainer._create_state(variables() if callable(variables) else variables)
        else:
            self._resume(checkpoints, saved)

        def prepare_folder(folder: epath.Path) -> None:
            if not saved and (folder / TRAIN).exists():
                _logger.warning("%s has no checkpoint, so its run starts over.", folder)
            if not saved or self._has_steps_left:  # Else the config would be one that never ran.
                run_folder.write_files(folder, self._step if saved else None)
            checkpoints.remove_unfinished()
            logged = self._step if saved else -1
            roll_back(folder / TRAIN, logged)
            for name in (TRAINING_EVAL, INFERENCE_EVAL):
                roll_back(folder / name, logged - self._evaluation_is_due())

        if folder is not None:
            on_first_process(lambda: prepare_folder(folder))

    def _resume(self, checkpoints: Checkpoints, saved: Mapping[str, Any]) -> None:
        step = self._step = saved["step"]
        self._evaluated_step, self._stopped_by = saved["evaluated_step"], saved["stopped_by"]
        self._scores, self._unsaved = {step: saved["scores"]}, False
        self.trainer._state = checkpoints.restore(step, self.trainer._states.abstract)
        self._window.set_state(saved["window"])
        self.hooks.set_state(saved["hooks"])
        if self._stopped_by:
            _logger.info("To train on, use a new MODEL_DIR that starts from this checkpoint.")
        elif step >= self.schedule.train_steps:
            _logger.info("The run is at step %d already. Raise TRAIN_STEPS to go on.", step)
        else:
            _logger.info("Resuming from step %d.", step)
            shard = self.trainer.partitioner.data_shard
            if saved["data_shards"] != shard[1]:
                _logger.warning(
                    "The data was read in %d shard(s) and now is in %d, so from here its order "
                    "differs from that of an unbroken run.",
                    saved["data_shards"],
                    shard[1],
                )
            self.feed.resume(step, checkpoints.data_position(step, shard))

    def _loop(self) -> None:
        self._finish_step()  # The evaluation at the start, or one that was interrupted.
        last = self.schedule.train_steps
        if self._has_steps_left:
            self.feed.start(last)
        with progress("training", last, self._step) as update:
            while self._has_steps_left:
                self._interrupts.check()
                self.hooks.profile(self._step + 1, self._window.paused)
                with jax.profiler.StepTraceAnnotation("train", step_num=self._step + 1):
                    with self._window.waiting_for_data():
                        batch = self.feed.peek()
                    self.trainer._dispatch(batch)
                self.feed.advance()
                self._step += 1
                self._unsaved = True
                self._finish_step()
                update(self._step - self._window.unfinished_steps(), self._reporter.note)
        if self._stopped_by:
            _logger.info("%s stopped the run at step %d.", self._stopped_by, self._step)

    def _finish_step(self) -> None:
        """Logs, evaluates and saves as due. Doing it again after a resume changes nothing."""
        step, schedule = self._step, self.schedule
        logs = bool(self._window.steps) and schedule.is_due(schedule.stats_period, step)
        if logs:
            self._end_window(run_hooks=True)
        evaluates = self._evaluation_is_due()
        if evaluates:
            self._evaluate()
        if self._stopped_by and self._window.steps:
            logs = True
            self._end_window(run_hooks=False)
        ranks = evaluates and self.best is not None and self.best.collections != [TRAIN]
        if ranks or self._stopped_by or schedule.is_due(schedule.checkpoint_period, step):
            self._save()
        if logs and self._window.seconds:
            self._reporter.report_seconds(step, self._window.seconds)
            self._window.seconds.clear()
        if self._checkpoints:
            self._checkpoints.check()

    def _end_window(self, *, run_hooks: bool) -> None:
        summary = self._window.close()
        self._unsaved = True
        self._reporter.report_window(self._step, summary)
        if run_hooks and self.hooks.uses(ActionMode.TRAIN):
            with self._window.paused():
                # Should a hook raise, nothing is saved: a resume could not show it this window.
                self._unsaved = False
                metrics = {ActionMode.TRAIN: {TRAIN: summary.result()}}
                self._stopped_by = self.hooks.run(self.trainer.train_state, metrics)
                self._unsaved = True

    def _evaluation_is_due(self) -> bool:
        step, schedule = self._step, self.schedule
        due = schedule.is_due(schedule.eval_period, step) or (schedule.eval_at_start and not step)
        return (
            due and bool(self.evaluations) and not self._stopped_by and self._evaluated_step != step
        )

    def _evaluate(self) -> None:
        step, state = self._step, self.trainer.train_state
        with self._window.paused("evaluate"):
            self._reporter.wait()  # So that lines print in order.
            results = self.evaluations.run(state, step, self._logs, self._interrupts.check)
            for collection, summary in by_collection(results).items():
                self._reporter.remember(collection, step, summary)
            self._score()
            if step:
                self._stopped_by = self.hooks.run(state, results)
        self._evaluated_step, self._unsaved = step, True

    def _score(self) -> None:
        step, best = self._step, self.best
        if best and (scores := on_first_process(lambda: best.scores(step, self._reporter.latest))):
            self._scores = {step: scores}

    def _save(self) -> None:
        if self._checkpoints is None or not self._unsaved:
            return
        step, state = self._step, self.trainer.train_state
        shard, self._unsaved = self.trainer.partitioner.data_shard, False
        with self._window.paused("checkpoint"):
            if bad := name_non_finite(state):
                _logger.warning("Step %d is not saved, because %s is not finite.", step, bad)
                return
            # A checkpoint must never be ahead of the logs, which a resume cannot write again.
            self._reporter.wait()
            self._logs.flush()
            if self.best and self.best.collections == [TRAIN]:
                self._score()
            saved = {
                "evaluated_step": self._evaluated_step,
                "stopped_by": self._stopped_by,
                "scores": self._scores.get(step, {}),
                "data_shards": shard[1],
                "hooks": self.hooks.get_state(),
                "window": self._window.get_state(),
            }
            self._checkpoints.save(step, state, saved, self.feed.get_position(), shard)

    def _close(self, _type: Any, error: BaseException | None, _traceback: Any) -> None:
        """Lets everything finish. A failure here does not hide the one that ended the run."""
        try:
            with contextlib.ExitStack() as stack:  # Last in, first out.
                stack.callback(self._logs.close)
                stack.callback(self._reporter.wait)
                # A background save may wait for a process that has died.
                if self._checkpoints and (
                    jax.process_count() == 1 or not isinstance(error, Exception)
                ):
                    stack.callback(self._checkpoints.wait)
                stack.callback(self.feed.close)
                stack.callback(self.hooks.profile, None, self._window.paused)
        except Exception as failure:
            if not isinstance(error, Exception):
                raise
            _logger.warning("%s", failure)
