"""What the plugin uses of T5X's private parts. It imports no T5X.

T5X has no releases to bound, so tests/t5x_plugin/test_contract.py checks each use.
"""

import contextlib
import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import PartitionSpec

from t5x_metrics._src.base.trees import Batch, PyTree
from t5x_metrics._src.interop.t5x.step import t5x_eval_step
from t5x_metrics._src.models.protocol import Model, abilities_of
from t5x_metrics._src.step.weight_metrics import WeightMetrics
from t5x_metrics._src.writers.writer import Writer

EvalStep = Callable[[PyTree, Batch], dict[str, Any]]  # From T5X's state and a batch to metrics.


def is_t5x_model(model: object) -> bool:
    modules = {cls.__module__ for cls in type(model).__mro__}
    return "t5x.models" in modules and hasattr(model, "_loss_normalizing_factor")


def loss_factor(model: Any) -> Any:
    return model._loss_normalizing_factor


def without_loss_factor(model: Any) -> Any:
    """Returns a copy whose loss is a sum."""
    summing = copy.copy(model)
    summing._loss_normalizing_factor = None
    return summing


def collection_of(metrics_manager: Any) -> str:
    """Such as `train` or `training_eval/<task>`."""
    return metrics_manager._name


def set_writer(metrics_manager: Any, writer: Writer) -> None:
    metrics_manager._writer = writer


@dataclasses.dataclass(frozen=True)
class TrainerParts:
    """What a T5X Trainer holds."""

    model: Model
    partitioner: Any  # T5X's.
    state_axes: PyTree
    learning_rate_fn: Callable[[jax.Array], Any]
    num_microbatches: int | None
    weight_metrics_computer: WeightMetrics | None
    rng_at: Callable[[jax.Array], jax.Array]
    state_lock: contextlib.AbstractContextManager[Any]


def parts_of(trainer: Any) -> TrainerParts:
    return TrainerParts(
        model=trainer._model,
        partitioner=trainer._partitioner,
        state_axes=trainer._train_state_axes,
        learning_rate_fn=trainer._learning_rate_fn,
        num_microbatches=trainer._num_microbatches,
        weight_metrics_computer=trainer._weight_metrics_computer,
        rng_at=trainer._get_step_rng,
        state_lock=trainer._train_state_mutex,
    )


def eval_step_of(trainer: Any, task: str) -> EvalStep:
    """The step that `compile_eval` made for this task, or else one that compiles when called."""
    return trainer._compiled_eval_steps.get(task, trainer._partitioned_eval_step)


class WithOurEvalStep:
    """Put before T5X's Trainer among a class's bases, it has `compile_eval` compile our step."""

    @functools.cached_property
    def _partitioned_eval_step(self) -> EvalStep:
        parts = parts_of(self)
        step = functools.partial(t5x_eval_step, abilities_of(parts.model))
        inputs = parts.state_axes, parts.partitioner.data_partition_spec
        return parts.partitioner.partition(step, inputs, PartitionSpec())
