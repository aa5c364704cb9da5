"""One optimiser step, as a pure function."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from t5x_metrics._src.base.batches import batch_size
from t5x_metrics._src.base.dtypes import as_float
from t5x_metrics._src.base.trees import Batch, PyTree, by_name
from t5x_metrics._src.metrics.statistics import Average, LastValue
from t5x_metrics._src.metrics.sums import StepsPerTime, Sum, Time, TimeRate
from t5x_metrics._src.models.abilities import Abilities
from t5x_metrics._src.step.gradients import accumulate_gradients
from t5x_metrics._src.step.non_finite import NonFiniteSteps, first_bad_parameter, went_bad
from t5x_metrics._src.step.state import TrainState


@dataclasses.dataclass(frozen=True)
class StepConfig:
    model: Abilities
    optimizer: Any  # Has `rate` and `apply`, as `Optimizer` does.
    num_microbatches: int
    rng_at: Callable[[jax.Array], jax.Array]  # By step, so a resumed run draws the same masks.
    weight_metrics_computer: Any
    peak_flops: float | None  # Of one device.
    batch_sharding: jax.sharding.NamedSharding
    param_shardings: PyTree
    skip_non_finite: bool


class StepMetrics(NamedTuple):
    """A step's metrics, or a window's Accumulators of them."""

    results: Any  # Left out of the window if the step is skipped.
    work: Any  # Rates and counts, which include skipped steps.


def train_step(
    config: StepConfig, state: TrainState, batch: Batch
) -> tuple[TrainState, StepMetrics]:
    if batch_size(batch) % config.num_microbatches:
        raise ValueError(
            f"A batch of {batch_size(batch)} does not split into {config.num_microbatches} "
            "microbatches. Change either number."
        )
    result = accumulate_gradients(
        config.model,
        state.params,
        state.flax_mutables,
        batch,
        config.rng_at(state.step),
        config.num_microbatches,
        config.batch_sharding,
        config.param_shardings,
    )
    if result.normalises_itself and config.num_microbatches > 1:
        raise ValueError(
            "The model divides its loss by a number counted in the batch, such as its real tokens. "
            "Each microbatch would use its own count, which gives a wrong loss and gradient. "
            "Return the sum, and give the divisor as `loss_normalizer(batch)`."
        )
    new = config.optimizer.apply(state, result.gradients).replace(flax_mutables=result.mutables)

    metrics = {**throughput(batch, config.batch_sharding.mesh.size), **result.metrics}
    metrics |= _flop_rates(result.flops, config)
    if (rate := config.optimizer.rate(state.step)) is not None:
        metrics["learning_rate"] = Average.from_model_output(rate)
        metrics["learning_rate/current"] = LastValue.from_model_output(rate)
    if config.weight_metrics_computer is not None:
        metrics |= config.weight_metrics_computer.compute_metrics(result.gradients, state, new)

    bad, parameter = ~jnp.isfinite(result.objective), jnp.int32(-1)
    if config.skip_non_finite:
        parameter = first_bad_parameter(result.gradients, new.params)
        bad |= (parameter >= 0) | went_bad(state.flax_mutables, new.flax_mutables)
        kept = state.replace(step=new.step, _skipped_in_a_row=state._skipped_in_a_row + 1)
        new = select(bad, kept, new.replace(_skipped_in_a_row=jnp.int32(0)))

    work = {k: m for k, m in metrics.items() if k.startswith(("timing/", "learning_rate"))}
    results = {k: m for k, m in metrics.items() if k not in work}
    work["total"] = _amounts(metrics)
    work["non_finite"] = NonFiniteSteps(
        count=bad.astype(jnp.int32),
        first_step=new.step,
        first_parameter=parameter,
        most_in_a_row=jnp.asarray(new._skipped_in_a_row),
        parameters=tuple(by_name(state.params)),
        guarded=config.skip_non_finite,
    )
    return new, StepMetrics(results, work)


def accumulate(window: StepMetrics, metrics: StepMetrics) -> StepMetrics:
    """Adds a step to a window."""
    results, non_finite = window.results.add(metrics.results), metrics.work["non_finite"]
    if non_finite.guarded:
        results = select(non_finite.count > 0, window.results, results)
    return StepMetrics(results, window.work.add(metrics.work))


def select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def target_weights(batch: Batch) -> jax.Array | None:
    """The weight of each target token, in a batch from one of seqio's feature converters."""
    weights = batch.get("decoder_loss_weights") if isinstance(batch, Mapping) else None
    return None if weights is None else as_float(weights)


def throughput(batch: Batch, num_devices: int) -> dict[str, Any]:
    """T5X's timing metrics, which need only the batch."""
    amounts: dict[str, Any] = {"seqs": batch_size(batch)}
    if (weights := target_weights(batch)) is not None:
        amounts |= {"target_tokens": weights.size, "real_target_tokens": (weights != 0).sum()}
    metrics: dict[str, Any] = {
        "timing/seconds": Time(),
        "timing/seqs": Sum.from_model_output(amounts["seqs"]),
        "timing/steps_per_second": StepsPerTime.from_model_output(),
    }
    for name, amount in amounts.items():
        metrics[f"timing/{name}_per_second"] = TimeRate.from_model_output(amount)
        per_core = as_float(amount) / num_devices
        metrics[f"timing/{name}_per_second_per_core"] = TimeRate.from_model_output(per_core)
    return metrics


def _flop_rates(flops: float, config: StepConfig) -> dict[str, Any]:
    rates = {"timing/model_flops_per_second": flops} if flops else {}
    if flops and config.peak_flops:
        rates["timing/model_flops_utilization"] = flops / (
            config.peak_flops * config.batch_sharding.mesh.size
        )
    return {tag: TimeRate.from_model_output(amount) for tag, amount in rates.items()}


def _amounts(metrics: Mapping[str, Any]) -> dict[str, Sum]:
    """The numerator of each `<name>_per_second`, to be totalled over the life of the run."""
    return {
        tag.removeprefix("timing/").removesuffix("_per_second"): Sum(metric.numerator)
        for tag, metric in metrics.items()
        if tag.endswith("_per_second") and hasattr(metric, "numerator")
    }
