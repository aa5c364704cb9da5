"""Records a trace of some steps."""

import logging
from typing import Any

import jax
from etils import epath

from t5x_metrics._src.base.arguments import require_count
from t5x_metrics._src.loop.hooks.base import BaseAction, MetricsByTask
from t5x_metrics._src.step.state import TrainState

_logger = logging.getLogger(__name__)


class ProfilerAction(BaseAction):
    """Records a JAX profiler trace of `num_steps` steps from `first_step`, on every process.

    Bind it under `TRAIN`. TensorBoard's profile plugin and Perfetto read the trace.

    >>> ProfilerAction("runs/a/profile", first_step=10, num_steps=3).steps
    range(10, 13)
    """

    acts_on_steps = True

    def __init__(
        self, log_dir: epath.PathLike, *, first_step: int = 10, num_steps: int = 5
    ) -> None:
        require_count("first_step", first_step)
        require_count("num_steps", num_steps)
        self.steps = range(first_step, first_step + num_steps)
        self.step_recorder = _Trace(str(log_dir))

    def __setstate__(self, state: dict[str, Any]) -> None:
        if "_log_dir" in state:  # Release 0.1 pickled it.
            state = {"steps": state["steps"], "step_recorder": _Trace(state["_log_dir"])}
        vars(self).update(state)

    def run(self, train_state: TrainState, metrics_by_task: MetricsByTask) -> bool:
        return False


class _Trace:
    """JAX's profiler as a `StepRecorder`."""

    def __init__(self, log_dir: str) -> None:
        self._log_dir = log_dir
        self.is_recording = False

    def start(self) -> None:
        jax.profiler.start_trace(self._log_dir)
        self.is_recording = True

    def stop(self) -> None:
        jax.profiler.stop_trace()
        self.is_recording = False
        _logger.info("Wrote a profiler trace to %s.", self._log_dir)
