"""One optimiser step, as a pure function that also notices values that are not finite."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import flax.struct
import jax
import jax.numpy as jnp

from t5x_metrics._src.base.batches import batch_size
from t5x_metrics._src.base.trees import Batch, PyTree, as_float, by_name, filled_from, matching
from t5x_metrics._src.metrics.base import Metric
from t5x_metrics._src.metrics.statistics import Average, LastValue
from t5x_metrics._src.metrics.sums import StepsPerTime, Sum, Time, TimeRate
from t5x_metrics._src.models.protocol import Abilities
from t5x_metrics._src.step.gradients import BatchResult, accumulate_gradients
from t5x_metrics._src.step.loss_form import LossForm
from t5x_metrics._src.step.state import TrainState, Update, UpdateRule
from t5x_metrics._src.step.weight_metrics import WeightMetrics

_WORK_PREFIXES = ("timing/", "learning_rate")


@dataclasses.dataclass(frozen=True)
class StepConfig:
    """All that a step depends on, besides its arguments."""

    model: Abilities
    optimizer: UpdateRule
    num_microbatches: int
    weight_metrics_computer: WeightMetrics | None
    peak_flops: float | None  # Of one device.
    batch_sharding: jax.sharding.NamedSharding
    param_shardings: PyTree
    skip_non_finite: bool
    ema_decay: float | None = None
    gradient_noise: bool = False
    loss_form: LossForm = dataclasses.field(default_factory=LossForm)


class Schedules(NamedTuple):
    """What a step gets by its number, so that a resumed run has the same masks and rates."""

    rng_at: Callable[[jax.Array], jax.Array]
    rate_at: Callable[[jax.Array], jax.Array | None]


class StepMetrics(NamedTuple):
    """A step's metrics, or a window's Accumulators of them."""

    results: Any  # Left out of the window if the step is skipped.
    work: Any  # Rates and counts, which include skipped steps.


def train_step(
    config: StepConfig, schedules: Schedules, state: TrainState, batch: Batch
) -> tuple[TrainState, StepMetrics]:
    """Returns the next state, and the metrics of this one step."""
    result = accumulate_gradients(
        config.model,
        config.loss_form,
        state.in_model_dtypes().params,
        state.flax_mutables,
        batch,
        schedules.rng_at(state.step),
        state.step,
        config.num_microbatches,
        config.batch_sharding,
        config.param_shardings,
        measure_noise=config.gradient_noise,
    )
    # Frozen parameters pass the rest of the step by, and so stay in their donated buffers.
    old = state.replace(params=matching(config.model.trainable, state.params))
    rate = schedules.rate_at(state.step)
    update = config.optimizer.apply(old, result.gradients, result.objective, rate)
    new = update.state.replace(flax_mutables=result.mutables)
    if old.ema is not None and config.ema_decay is not None:
        new = new.replace(ema=old.ema.add(new.with_optimizers_weights().params, config.ema_decay))

    metrics = throughput(batch, config.batch_sharding.mesh.size) | result.metrics
    metrics |= _flop_rates(result.flops, config) | _learning_rates(update)
    if result.noise is not None:
        metrics["gradient_noise"] = result.noise
    if config.weight_metrics_computer is not None:
        metrics |= config.weight_metrics_computer.compute_metrics(result.gradients, old, new)

    new, non_finite = _check_finite(old, new, result, skip=config.skip_non_finite)
    new = new.replace(params=filled_from(state.params, new.params))
    work = {tag: metric for tag, metric in metrics.items() if tag.startswith(_WORK_PREFIXES)}
    results = {tag: metric for tag, metric in metrics.items() if tag not in work}
    work["total"] = _amounts(metrics)
    work["non_finite"] = non_finite
    return new, StepMetrics(results, work)


def accumulate(window: StepMetrics, metrics: StepMetrics) -> StepMetrics:
    """Adds a step to a window."""
    results = window.results.add(metrics.results)
    non_finite = metrics.work["non_finite"]
    if non_finite.guarded:
        results = _select(non_finite.count > 0, window.results, results)
    return StepMetrics(results, window.work.add(metrics.work))


class NonFiniteSteps(Metric):
    """How many steps were not finite, and the first of them, with its first bad parameter."""

    count: jax.Array
    first_step: jax.Array
    first_parameter: jax.Array  # An index into `parameters`, or -1 if none was bad.
    most_in_a_row: jax.Array
    parameters: tuple[str, ...] = flax.struct.field(pytree_node=False)
    guarded: bool = flax.struct.field(pytree_node=False)

    def merge(self, other: Self) -> Self:
        return self.replace(
            count=self.count + other.count,
            first_step=jnp.where(self.count > 0, self.first_step, other.first_step),
            first_parameter=jnp.where(self.count > 0, self.first_parameter, other.first_parameter),
            most_in_a_row=jnp.maximum(self.most_in_a_row, other.most_in_a_row),
        )

    def compute(self) -> dict[str, Any]:  # type: ignore[override]
        if not self.count:
            return {"count": self.count} if self.guarded else {}
        values: dict[str, Any] = {"count": self.count, "first_step": self.first_step}
        if self.guarded:
            values["most_in_a_row"] = self.most_in_a_row
        if self.first_parameter >= 0:
            values["first_parameter"] = self.parameters[int(self.first_parameter)]
        return values


def _check_finite(
    old: TrainState, new: TrainState, result: BatchResult, *, skip: bool
) -> tuple[TrainState, NonFiniteSteps]:
    """Returns the state to go on with. Without `skip` only the loss is checked, which is free."""
    is_bad = ~jnp.isfinite(result.objective)
    parameter = jnp.int32(-1)
    if skip:
        parameter = _first_bad_parameter(result.gradients, new.params)
        is_bad |= (parameter >= 0) | _went_bad(old.flax_mutables, new.flax_mutables)
        kept = _select(is_bad, old, new)
        in_a_row = jnp.where(is_bad, old.skipped_in_a_row + 1, 0)
        new = kept.replace(step=new.step, _skipped_in_a_row=in_a_row)
    non_finite = NonFiniteSteps(
        count=is_bad.astype(jnp.int32),
        first_step=new.step,
        first_parameter=parameter,
        most_in_a_row=jnp.asarray(new.skipped_in_a_row),
        parameters=tuple(by_name(old.params)),
        guarded=skip,
    )
    return new, non_finite


def _first_bad_parameter(gradients: PyTree, new_params: PyTree) -> jax.Array:
    """The index of the first parameter with a bad gradient, else with a bad new value, else -1."""
    # Squared, as the optimiser will: an infinite second moment would freeze the parameter.
    good_gradients = [jnp.isfinite(jnp.square(x)).all() for x in jax.tree.leaves(gradients)]
    good_params = [jnp.isfinite(x).all() for x in jax.tree.leaves(new_params)]
    is_good = jnp.stack(good_gradients + good_params)
    return jnp.where(is_good.all(), -1, is_good.argmin() % len(good_params)).astype(jnp.int32)


def _went_bad(old: PyTree, new: PyTree) -> jax.Array:
    """Whether finite mutable state became non-finite. A running extreme may start at infinity."""
    pairs = zip(_floats(old).values(), _floats(new).values(), strict=True)
    flags = [(jnp.isfinite(before) & ~jnp.isfinite(after)).any() for before, after in pairs]
    return jnp.array(flags, bool).any()


def name_non_finite(state: TrainState) -> str | None:
    """Waits for the device, and names a non-finite parameter or mutable state with a NaN."""
    flags = _flag_bad_arrays(_floats(state.params), _floats(state.flax_mutables))
    of_params, of_mutables = jax.device_get(flags)
    for name, is_bad in [*of_params.items(), *of_mutables.items()]:
        if is_bad:
            return name
    return None


@jax.jit
def _flag_bad_arrays(params: PyTree, mutables: PyTree) -> tuple[PyTree, PyTree]:
    not_finite = jax.tree.map(lambda x: ~jnp.isfinite(x).all(), params)
    has_nan = jax.tree.map(lambda x: jnp.isnan(x).any(), mutables)
    return not_finite, has_nan


def _floats(tree: PyTree) -> dict[str, jax.Array]:
    return {name: x for name, x in by_name(tree).items() if jnp.issubdtype(x.dtype, jnp.inexact)}


def _select(condition: jax.Array, if_true: Any, if_false: Any) -> Any:
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), if_true, if_false)


def target_weights(batch: Batch) -> jax.Array | None:
    """The weight of each target token, in a batch from one of seqio's feature converters."""
    weights = batch.get("decoder_loss_weights") if isinstance(batch, Mapping) else None
    if weights is None:
        return None
    targets = batch.get("decoder_target_tokens")
    if targets is not None and targets.shape == weights.shape and targets.dtype.kind == "i":
        weights = jnp.where(targets < 0, 0, weights)  # As -100, which marks what is ignored.
    return as_float(weights)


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


def _learning_rates(update: Update) -> dict[str, Any]:
    metrics: dict[str, Any] = {}
    if update.rate is not None:
        metrics["learning_rate"] = Average.from_model_output(update.rate)
        metrics["learning_rate/current"] = LastValue.from_model_output(update.rate)
    for number, scale in enumerate(update.plateau_scales, start=1):
        suffix = "" if number == 1 else f"_{number}"
        metrics[f"learning_rate/plateau_scale{suffix}"] = LastValue.from_model_output(scale)
    return metrics


def _flop_rates(flops: float, config: StepConfig) -> dict[str, Any]:
    if not flops:
        return {}
    rates = {"timing/model_flops_per_second": flops}
    if config.peak_flops:
        peak_of_mesh = config.peak_flops * config.batch_sharding.mesh.size
        rates["timing/model_flops_utilization"] = flops / peak_of_mesh
    return {tag: TimeRate.from_model_output(amount) for tag, amount in rates.items()}


def _amounts(metrics: Mapping[str, Any]) -> dict[str, Sum]:
    """The numerator of each `<name>_per_second`, to be totalled over the life of the run."""
    return {
        tag.removeprefix("timing/").removesuffix("_per_second"): Sum(metric.numerator)
        for tag, metric in metrics.items()
        if tag.endswith("_per_second") and hasattr(metric, "numerator")
    }
