import enum
import math
import threading
import time
import types

import jax

import t5x_metrics as tm

ActionMode = enum.Enum("ActionMode", ["TRAIN", "TRAIN_EVAL", "INFER_EVAL"])


class TerminateOnNanAction:
    def __init__(self, task, metric="loss"):
        self._task, self._metric = task, metric

    def run(self, train_state, metrics_by_task):
        return not math.isfinite(metrics_by_task[self._task][self._metric].value)


class EarlyStoppingAction:
    """Stops once the last `patience` values have not improved."""

    def __init__(self, metric, mode, patience=3):
        self._task, self._metric = metric
        self._metric_history, self._mode, self._patience = [], mode, patience

    def run(self, train_state, metrics_by_task):
        self._metric_history.append(metrics_by_task[self._task][self._metric].value)
        last = self._metric_history[-self._patience :]
        return len(last) == self._patience and last == sorted(last, reverse=self._mode == "max")


class WeightMetricsComputer:
    def compute_metrics(self, gradients, old_train_state, new_train_state):
        old, new = old_train_state.optimizer.target, new_train_state.optimizer.target
        sizes = {name: ((new[name] - old[name]) ** 2).mean() ** 0.5 for name in new}
        return {f"weight_update_rms/{k}": tm.AveragePerStep(total=x) for k, x in sizes.items()}


class MetricsManager:
    def __init__(self, name):
        self._name, self.summary_dir = name, None
        self._writer = types.SimpleNamespace(write_scalars=lambda *_: None, close=lambda: None)

    def write_scalar(self, key, val, step):
        self._writer.write_scalars(int(step), {key: val})

    def close(self):
        self._writer.close()


class BaseTrainer:
    """It takes no steps itself, since the plugin replaces all that does."""

    def __init__(
        self, model, train_state, partitioner, eval_names, summary_dir, train_state_axes, rng
    ):
        self._model, self._partitioner = model, partitioner
        self._train_state_axes, self._train_state_mutex = train_state_axes, threading.RLock()
        self._compiled_eval_steps, self._key = {}, rng
        self.train_state, self.stop_training = train_state, False
        self.train_metrics_manager = MetricsManager("train")
        self.eval_metrics_managers = {
            name: MetricsManager(f"training_eval/{name}") for name in eval_names
        }

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def train_state(self):
        with self._train_state_mutex:
            return self._state

    @train_state.setter
    def train_state(self, state):
        self._state = state

    def _get_step_rng(self, step):
        return jax.random.fold_in(self._key, step)

    def compile_eval(self, batches):
        for name, batch in batches.items():
            start, step, state = time.monotonic(), self._partitioned_eval_step, self.train_state
            self._compiled_eval_steps[name] = self._partitioner.compile(step, state, batch)
            seconds, manager = time.monotonic() - start, self.eval_metrics_managers[name]
            manager.write_scalar("timing/compilation_seconds", seconds, state.step)

    def close(self):
        for manager in (self.train_metrics_manager, *self.eval_metrics_managers.values()):
            manager.close()


class Trainer(BaseTrainer):
    def __init__(
        self, *, learning_rate_fn, num_microbatches, weight_metrics_computer=None, **arguments
    ):
        super().__init__(**arguments)
        self._learning_rate_fn, self._num_microbatches = learning_rate_fn, num_microbatches
        self._weight_metrics_computer = weight_metrics_computer
