"""T5X's Trainer, with our step, window and writers."""

import concurrent.futures
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import t5x.trainer
import t5x.utils
from etils import epath
from jax.experimental import multihost_utils
from jax.sharding import NamedSharding, PartitionSpec

from t5x_metrics._src.base.json_lines import keep_rows
from t5x_metrics._src.base.timer import WorkTimer
from t5x_metrics._src.interop.t5x.adapt import adapt_model
from t5x_metrics._src.interop.t5x.bindings import hooks_of_the_step, stock_trainer_arguments
from t5x_metrics._src.interop.t5x.step import (
    StateOptimizer,
    StateWeightMetrics,
    t5x_eval_step,
    t5x_train_step,
)
from t5x_metrics._src.loop.hooks import Hooks
from t5x_metrics._src.loop.reporter import Reporter
from t5x_metrics._src.metrics.accumulator import Accumulator
from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.models.abilities import abilities_of
from t5x_metrics._src.runs.layout import METRICS
from t5x_metrics._src.runs.logs import RunLogs
from t5x_metrics._src.sharding.placement import put
from t5x_metrics._src.step.flops import known_peak_flops
from t5x_metrics._src.step.train_step import StepConfig, accumulate
from t5x_metrics._src.step.window import Window


class Trainer(t5x.trainer.Trainer):
    """Takes the place of `t5x.trainer.Trainer`, and its gin bindings. `t5x_plugin.gin` binds it.

    Args:
      writers: as for `t5x_metrics.train`.
      **arguments: those of T5X's Trainer.

    >>> issubclass(Trainer, t5x.trainer.BaseTrainer)
    True
    """

    train_state: Any

    def __init__(self, *, writers: Sequence[Any] | None = None, **arguments: Any) -> None:
        arguments = stock_trainer_arguments(Trainer) | arguments
        folder, arguments["summary_dir"] = arguments["summary_dir"], None
        super().__init__(**arguments)
        self._model = adapt_model(arguments["model"])
        self._hooks = Hooks({"TRAIN": hooks_of_the_step()})
        self._replicated = NamedSharding(self._partitioner.mesh, PartitionSpec())
        self._skipped_in_a_row = put(np.int32(0), self._replicated)
        self._window: Any = None
        self._logs = RunLogs(folder, writers)
        self._reporter = Reporter(self._logs)
        for manager in (self.train_metrics_manager, *self.eval_metrics_managers.values()):
            manager._writer = self._logs.writer(manager._name)
            manager.summary_dir = folder and str(epath.Path(folder) / manager._name)
            if folder and jax.process_index() == 0:  # Rows that a killed run wrote after its save.
                path = epath.Path(manager.summary_dir) / METRICS
                keep_rows(path, lambda step: step <= self._step())

    @property
    def stop_training(self) -> bool:
        return vars(self).get("_stop_training", False)

    @stop_training.setter
    def stop_training(self, stop: bool) -> None:
        # T5X assigns each mode's decision in turn, so a later mode would undo a stop.
        self._stop_training = self.stop_training or stop

    def compile_train(self, batch: Any) -> None:
        mesh, computer = self._partitioner.mesh, self._weight_metrics_computer
        rows, axes = self._partitioner.data_partition_spec, self._train_state_axes
        config = StepConfig(
            model=abilities_of(self._model),
            optimizer=StateOptimizer(self._learning_rate_fn),
            num_microbatches=self._num_microbatches or 1,
            rng_at=self._get_step_rng,
            weight_metrics_computer=computer and StateWeightMetrics(computer),
            peak_flops=known_peak_flops(mesh.devices.flat[0]),
            batch_sharding=NamedSharding(mesh, rows),
            param_shardings=None,
            skip_non_finite=self._hooks.skips_non_finite,
        )
        core = jax.jit(functools.partial(t5x_train_step, config))

        def step(state: Any, skipped: Any, window: Any, batch: Any) -> Any:
            state, skipped, metrics = core(state, skipped, batch)
            return state, skipped, accumulate(window, metrics), metrics.work["non_finite"].count

        whole, partition = PartitionSpec(), self._partitioner.partition
        state = self.train_state, self._skipped_in_a_row
        traced = partition(lambda *args: core(*args)[2], (axes, whole, rows), None)
        self._window = Window(jax.eval_shape(traced, *state, batch), self._replicated)
        partitioned = partition(
            step, (axes, whole, whole, rows), (axes, whole, whole, whole), (), (0, 2)
        )
        with self._window.paused("compilation"):
            arguments = *state, self._window.accumulators, batch
            self._compiled_train_step = self._partitioner.compile(partitioned, *arguments)

    def train(
        self, batch_iter: Iterator[Any], num_steps: int, start_step: int | None = None
    ) -> concurrent.futures.Future[Summary]:
        with self._train_state_mutex:
            first = 1 + (self._step() if start_step is None else start_step)
            batches = (next(batch_iter) for _ in range(num_steps))
            if self._window is None:
                self.compile_train(batch := next(batches))
                batches = (b for part in ([batch], batches) for b in part)
            window = self._window
            window.restart_clock()  # T5X has evaluated or saved since the last call.
            for step in range(first, first + num_steps):
                self._hooks.profile(step, window.paused)
                with jax.profiler.StepTraceAnnotation("train", step_num=step):
                    with window.waiting_for_data():
                        batch = next(batches)
                    self.train_state, self._skipped_in_a_row, *outputs = self._compiled_train_step(
                        self.train_state, self._skipped_in_a_row, window.accumulators, batch
                    )
                    window.end_step(*outputs)
            self._hooks.profile(first + num_steps, window.paused, may_start=False)
        return self._reporter.report_window(first + num_steps - 1, window.close())

    def eval(self, batch_iters: Mapping[str, Iterator[Any]]) -> dict[str, Summary]:
        self._reporter.wait()
        summaries = {name: self._evaluate(name, batches) for name, batches in batch_iters.items()}
        for name, summary in summaries.items():
            self._logs.write(self.eval_metrics_managers[name]._name, self._step(), summary)
        return summaries

    def close(self) -> None:
        if self._window is not None:
            self._hooks.profile(None, self._window.paused)
        try:
            self._reporter.wait()
        finally:
            self._logs.close()
            super().close()

    @functools.cached_property
    def _partitioned_eval_step(self) -> Any:
        inputs = self._train_state_axes, self._partitioner.data_partition_spec
        step = functools.partial(t5x_eval_step, abilities_of(self._model))
        return self._partitioner.partition(step, inputs, PartitionSpec())

    def _evaluate(self, name: str, batches: Iterator[Any]) -> Summary:
        step = self._compiled_eval_steps.get(name, self._partitioned_eval_step)
        mismatch = f"The processes have different numbers of batches for {name}."
        acc, timer = None, WorkTimer()
        timer.start()
        for number, batch in enumerate(batches):
            t5x.utils.multihost_assert_equal(np.int32(number), mismatch)
            if jax.process_count() > 1:
                layout = self._partitioner.mesh, self._partitioner.data_partition_spec
                batch = multihost_utils.host_local_array_to_global_array(batch, *layout)
            metrics = step(self.train_state, batch)
            acc = (acc or Accumulator.create(metrics)).add(metrics)
        t5x.utils.multihost_assert_equal(np.int32(-1), mismatch)
        if acc is None:
            raise ValueError(f"The evaluation data of {name} has no whole batch.")
        return acc.compute_values(duration=timer.lap(acc).result())

    def _step(self) -> int:
        return int(t5x.utils.get_local_data(self.train_state.step))
