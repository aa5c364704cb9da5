"""Compiles our step with T5X's partitioner. It imports no T5X."""

from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from t5x_metrics._src.base.trees import Batch, PyTree
from t5x_metrics._src.interop.t5x.step import Carried
from t5x_metrics._src.step.compiled import StepFunction, WindowedStep
from t5x_metrics._src.step.train_step import StepMetrics

_WHOLE = PartitionSpec()


class T5XCompiler:
    """A `Compiler` for T5X's train state, whose arrays lie as `state_axes` says."""

    def __init__(self, partitioner: Any, state_axes: PyTree) -> None:
        self._partitioner = partitioner
        self._state_axes = Carried(state_axes, _WHOLE)
        self._batch_axes = partitioner.data_partition_spec
        self.replicated = NamedSharding(partitioner.mesh, _WHOLE)

    def trace(self, step: StepFunction[Carried], state: Carried, batch: Batch) -> StepMetrics:
        def metrics_of(state: Carried, batch: Batch) -> StepMetrics:
            _, metrics = step(state, batch)
            return metrics

        partitioned = self._partitioner.partition(
            metrics_of,
            in_axis_resources=(self._state_axes, self._batch_axes),
            out_axis_resources=None,
        )
        return jax.eval_shape(partitioned, state, batch)

    def compile(
        self, step: WindowedStep[Carried], state: Carried, window: StepMetrics, batch: Batch
    ) -> jax.stages.Compiled:
        partitioned = self._partitioner.partition(
            step,
            in_axis_resources=(self._state_axes, _WHOLE, self._batch_axes),
            out_axis_resources=(self._state_axes, _WHOLE, _WHOLE),
            donate_argnums=(0, 1),
        )
        return self._partitioner.compile(partitioned, state, window, batch)
