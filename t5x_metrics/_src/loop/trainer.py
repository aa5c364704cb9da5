"""Wires the step to a model, an optimiser and a mesh, and holds the state that it changes."""

import concurrent.futures
import dataclasses
import functools
import logging
from collections.abc import Iterable, Mapping
from typing import final

import jax
import optax
from etils import epath
from jax.tree_util import Partial

from t5x_metrics._src.base.arguments import (
    require_count,
    require_instance,
    require_number,
    require_pattern,
)
from t5x_metrics._src.base.batches import to_host
from t5x_metrics._src.base.lazy_arrays import Array
from t5x_metrics._src.base.processes import gather
from t5x_metrics._src.base.trees import Batch, PyTree, by_name, key_name, matching, without
from t5x_metrics._src.evaluation.by_loss import LossEvaluator
from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.models.protocol import Abilities, Model, abilities_of, check_model
from t5x_metrics._src.runs.checkpoint_files import read_header
from t5x_metrics._src.runs.checkpoints import holds_average, read_state
from t5x_metrics._src.sharding.partitioner import Partitioner
from t5x_metrics._src.sharding.placement import outside_users_mesh, put
from t5x_metrics._src.step.compiled import CompiledStep, MeshCompiler
from t5x_metrics._src.step.flops import known_peak_flops
from t5x_metrics._src.step.loss_form import LossForm
from t5x_metrics._src.step.loss_probes import form_for_microbatches, whole_on_host
from t5x_metrics._src.step.optax_optimizer import OptaxChoice, OptaxOptimizer, with_weight_decay
from t5x_metrics._src.step.schedules import LearningRate, NamedSchedule
from t5x_metrics._src.step.state import Optimizer, TrainState, WeightAverage
from t5x_metrics._src.step.state_factory import StateFactory
from t5x_metrics._src.step.train_step import Schedules, StepConfig, StepMetrics, train_step
from t5x_metrics._src.step.weight_metrics import WeightMetrics, WeightMetricsComputer

_logger = logging.getLogger(__name__)


@dataclasses.dataclass(eq=False)
class Learner:
    """What a `Trainer` hands to the loop. Call `trace`, give it a state, and then `advance`."""

    arguments: Mapping[str, object]  # The `Trainer`'s, for the run's record.
    rate_schedule: NamedSchedule | None  # The optimiser's, which may need the run's length.
    model: Abilities
    optimizer: Optimizer
    partitioner: Partitioner
    num_microbatches: int
    seed: int
    weight_metrics_computer: WeightMetrics | None
    peak_flops: float | None
    new_parameters: str | None
    ema_decay: float | None
    gradient_noise: bool

    def __post_init__(self) -> None:
        self.evaluator = LossEvaluator(self.model, self.partitioner, self.seed)
        self._state: TrainState | None = None

    @property
    def has_state(self) -> bool:
        return self._state is not None

    @property
    def state(self) -> TrainState:
        if self._state is None:
            raise ValueError("The trainer has no state yet. Call `initialize` or `step` first.")
        return self._state

    @state.setter
    def state(self, state: TrainState) -> None:
        self._state = state

    def shard(self, batch: Batch) -> Batch:
        """Builds the global batch from this process's NumPy shard of it."""
        return self.partitioner.placement.shard_batch(batch, self.num_microbatches)

    def trace(self, batch: Batch, *, skip_non_finite: bool = False) -> None:
        """Builds `states` and `step` for global batches like this one, without compiling."""
        _check_scalars(batch)
        placement = self.partitioner.placement
        self.states = StateFactory(
            self.model.model,
            batch,
            self.partitioner,
            self.optimizer,
            trainable=self.model.trainable,
            new_parameters=self.new_parameters,
        )
        self._first_batch = whole_on_host(batch)
        self.evaluator.scale_to(self._first_batch)
        self._config = StepConfig(
            model=self.model,
            optimizer=self.optimizer,
            num_microbatches=self.num_microbatches,
            weight_metrics_computer=self.weight_metrics_computer,
            peak_flops=self.peak_flops,
            batch_sharding=placement.batch_sharding,
            param_shardings=self.states.shardings.params,
            skip_non_finite=skip_non_finite,
            ema_decay=self.ema_decay,
            gradient_noise=self.gradient_noise,
            loss_form=LossForm.declared_by(self.model),
        )
        abstract = self.abstract
        if self.model.trainable is not None:
            trained = matching(self.model.trainable, abstract.params)
            _logger.info("Training %s of %s parameters.", _count(trained), _count(abstract.params))
        # They go in beside the batch, so that one program serves any seed and learning rate.
        schedules = Schedules(Partial(_dropout_key, self.seed), self.optimizer.schedule())
        self._schedules = placement.replicate(schedules)
        self.step: CompiledStep[TrainState] = CompiledStep(
            functools.partial(_step, self._config),
            MeshCompiler(placement, abstract),
            abstract,
            (self._schedules, batch),
        )

    def _start_from(self, state: TrainState) -> None:
        """Microbatches need the loss's form, which takes values to find unless it is declared."""
        if self.num_microbatches > 1 and self.model.loss_reduction is None:
            placement = self.partitioner.placement
            with placement.tracing():
                form = form_for_microbatches(
                    self.model,
                    state,
                    self._first_batch,
                    self.num_microbatches,
                    placement.batch_sharding,
                )
            if form != self._config.loss_form:
                self._config = dataclasses.replace(self._config, loss_form=form)
                self.step.replace_step(functools.partial(_step, self._config))
        trained = matching(self.model.trainable, state.params)
        self._optimizer_settings = self.optimizer.settings(trained, state.opt_state)
        self.state = state

    def create_state(self, variables: Mapping[str, PyTree] | None) -> None:
        state = self.states.create(self.seed, variables)
        if self.ema_decay is not None:
            state = self._start_average(state)
        self._start_from(jax.block_until_ready(state))

    def restore_state(self, checkpoint: epath.Path, base: Mapping[str, Array]) -> None:
        """`base` has the parameters that the checkpoint only refers to, by name.

        Averaging may have been switched on since the checkpoint was saved.
        """
        was_averaged = holds_average(checkpoint)
        if was_averaged and self.ema_decay is None:
            raise ValueError(
                f"{checkpoint} has averaged weights, which would be lost without `ema_decay` "
                "(EMA_DECAY). Set it again. To go on without them, start a new run from this one."
            )
        header = read_header(checkpoint)
        abstract = self._abstract(with_average=was_averaged)
        # Releases before 0.3 kept trained parameters in the model's own types.
        narrow = {
            name: dtype
            for name, dtype in abstract.model_dtypes
            if header["arrays"].get(f"params/{name}", "").startswith(dtype)
        }
        as_stored = jax.tree.map_with_path(
            lambda path, x: x.update(dtype=narrow.get(key_name(path), x.dtype)), abstract.params
        )
        state = read_state(checkpoint, abstract.replace(params=without(base, as_stored)))
        stored = by_name(state.params)
        params = [
            put(base[name], like.sharding) if name in base else stored[name].astype(like.dtype)
            for name, like in by_name(abstract.params).items()
        ]
        state = state.replace(
            params=jax.tree.unflatten(jax.tree.structure(abstract.params), params)
        )
        if self.ema_decay is not None and not was_averaged:
            _logger.info("The weights are averaged from here on.")
            state = self._start_average(state)
        # The run's evaluations stay on one scale, so that they can be ranked.
        self.evaluator.training_batch = header.get("training_batch")
        self._start_from(state)
        then = header.get("optimizer_settings")
        self.optimizer.apply_changes(state.opt_state, then, self._optimizer_settings)

    def notes(self) -> dict[str, object]:
        """What a checkpoint is to hold for `restore_state`, besides the state."""
        return {
            "training_batch": self.evaluator.training_batch,
            "optimizer_settings": self._optimizer_settings,
        }

    @property
    def abstract(self) -> TrainState:
        """The state as `jax.ShapeDtypeStruct`s with shardings."""
        return self._abstract(with_average=self.ema_decay is not None)

    def _abstract(self, *, with_average: bool) -> TrainState:
        state = self.states.abstract
        if not with_average:
            return state
        trained = matching(self.model.trainable, state.params)
        average = jax.tree.map(
            lambda x, like: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=like.sharding),
            jax.eval_shape(WeightAverage.start, trained),
            WeightAverage(trained, state.step),
        )
        return state.replace(ema=average)

    def _start_average(self, state: TrainState) -> TrainState:
        shardings = jax.tree.map(lambda x: x.sharding, self.abstract.ema)
        start = jax.jit(WeightAverage.start, out_shardings=shardings)
        return state.replace(ema=start(matching(self.model.trainable, state.params)))

    def advance(self, batch: Batch) -> None:
        """Dispatches one step on a global batch."""
        self.state = self.step(self.state, (self._schedules, batch))


def _step(
    config: StepConfig, state: TrainState, inputs: tuple[Schedules, Batch]
) -> tuple[TrainState, StepMetrics]:
    schedules, batch = inputs
    return train_step(config, schedules, state, batch)


def _check_scalars(batch: Batch) -> None:
    """Each process gives its devices their copy of a scalar, and no later code compares them."""
    for name, leaf in by_name(batch).items():
        if not leaf.shape and len(values := set(gather(str(leaf.addressable_data(0))))) > 1:
            raise ValueError(
                f"The batch's scalar {name!r} differs between processes: {sorted(values)}. A "
                "scalar holds for the whole batch. Make it the same, or give it a value a row."
            )


def _count(params: PyTree) -> str:
    return f"{sum(param.size for param in jax.tree.leaves(params)):,}"


def _dropout_key(seed: jax.Array, step: jax.Array) -> jax.Array:
    """Key 0 of the seed is left to the parameters."""
    return jax.random.fold_in(jax.random.PRNGKey(seed), step + 1)


@final  # `train` runs the compiled step itself, so it would pass over an override.
class Trainer:
    """One compiled, donated step that loops over microbatches and carries the metrics.

    Pass it to `train` for a whole run, or call `step` and `summarize` from a loop of your own.

    Args:
      model: follows the `Model` protocol.
      optimizer: an optax function that takes `learning_rate`. A ready
        `optax.GradientTransformation` works too, but its rate cannot be logged.
      learning_rate: a number, or a schedule: a function of the number of steps taken.
      warmup_steps: in which the rate rises from 0; a number below 1 is a share of the run.
      lr_schedule: after the warm-up, "constant", "linear" or "cosine" down to 0, or "rsqrt".
      weight_decay: replaces the optimiser's own, and spares norms and biases.
      max_grad_norm: clips the whole batch's gradient to this global norm.
      num_microbatches: how many parts of a batch to differentiate in turn, to save memory.
      partitioner: by default data parallelism over all devices.
      seed: of the initial parameters and of dropout.
      weight_metrics_computer: adds statistics of each parameter.
      peak_flops: one device's FLOP/s, for utilisation; known for common GPUs and TPUs.
      trainable: a regular expression, searched for in names like `encoder/layer_0/kernel`. The
        other parameters are frozen. By default the model's own `trainable`, or else all.
      new_parameters: a regular expression for the parameters that initial variables may lack, or
        have in another shape. Those are initialised as in a new model.
      ema_decay: keeps a moving average of the trained parameters, with this decay a step, such
        as 0.999. Evaluation and export use it, and `train_state.averaged()` gives it.
      gradient_noise: logs `gradient_noise/scale`, a guide to the batch size, from microbatches.

    >>> import numpy as np
    >>> class Scale:
    ...     def get_initial_variables(self, rng, input_shapes, input_types):
    ...         return {"params": {"w": 1.0}}
    ...
    ...     def loss_fn(self, params, batch, dropout_rng):
    ...         return (params["w"] * batch["x"]).sum(), {}
    >>> trainer = Trainer(Scale(), optimizer=optax.sgd, learning_rate=0.125, num_microbatches=2)
    >>> trainer.step({"x": np.ones(16, np.float32)})
    >>> trainer.summarize().result()["loss"].value, float(trainer.train_state.params["w"])
    (16.0, -1.0)
    """

    def __init__(
        self,
        model: Model,
        *,
        optimizer: OptaxChoice = optax.adamw,
        learning_rate: LearningRate | None = None,
        warmup_steps: float | None = None,
        lr_schedule: str | None = None,
        weight_decay: float | None = None,
        max_grad_norm: float | None = None,
        num_microbatches: int | None = 1,
        partitioner: Partitioner | None = None,
        seed: int = 0,
        weight_metrics_computer: WeightMetricsComputer | None = None,
        peak_flops: float | None = None,
        trainable: str | None = None,
        new_parameters: str | None = None,
        ema_decay: float | None = None,
        gradient_noise: bool = False,
    ) -> None:
        arguments = {name: value for name, value in locals().items() if name != "self"}
        check_model(model)
        self.model = model
        self.partitioner = Partitioner() if partitioner is None else partitioner
        self.num_microbatches = 1 if num_microbatches is None else num_microbatches
        require_instance("partitioner", self.partitioner, Partitioner)
        require_count("num_microbatches", self.num_microbatches)
        require_count("seed", seed, least=0)
        if weight_metrics_computer is not None:
            require_instance(
                "weight_metrics_computer", weight_metrics_computer, WeightMetricsComputer
            )
        if peak_flops is not None:
            require_number("peak_flops", peak_flops)
        if new_parameters is not None:
            require_pattern("new_parameters", new_parameters)
        if ema_decay is not None:
            require_number("ema_decay", ema_decay, below=1)
        if ema_decay == 0:
            raise ValueError("`ema_decay=0` would average nothing. Give one like 0.999, or `None`.")
        if gradient_noise and self.num_microbatches == 1:
            raise ValueError(
                "`gradient_noise` compares the gradients of microbatches. Set `num_microbatches` "
                "(NUM_MICROBATCHES) to 2 or more."
            )
        abilities = abilities_of(model)
        if trainable is not None:
            require_pattern("trainable", trainable)
            abilities = dataclasses.replace(abilities, trainable=trainable)
        schedule = None
        if warmup_steps is not None or lr_schedule is not None:
            schedule = NamedSchedule(learning_rate, lr_schedule, warmup_steps)
        if weight_decay is not None:
            optimizer = with_weight_decay(optimizer, weight_decay)
        self.learner = Learner(
            arguments=arguments,
            rate_schedule=schedule,
            model=abilities,
            optimizer=OptaxOptimizer(optimizer, schedule or learning_rate, max_grad_norm),
            partitioner=self.partitioner,
            num_microbatches=self.num_microbatches,
            seed=seed,
            weight_metrics_computer=weight_metrics_computer,
            peak_flops=peak_flops or known_peak_flops(self.partitioner.mesh.devices.flat[0]),
            new_parameters=new_parameters,
            ema_decay=ema_decay,
            gradient_noise=gradient_noise,
        )

    @property
    def train_state(self) -> TrainState:
        """The current state. The next step donates its arrays, so copy what you want to keep."""
        return self.learner.state

    @outside_users_mesh
    def initialize(self, batch: Batch, variables: Mapping[str, PyTree] | None = None) -> None:
        """Creates the state for batches like this one, from `{"params": ...}` or at random."""
        self.learner.trace(self.learner.shard(to_host(batch)))
        self.learner.create_state(variables)

    @outside_users_mesh
    def step(self, batch: Batch) -> None:
        """Dispatches one step on this process's shard of a batch. It does not wait."""
        if not self.learner.has_state:
            self.initialize(batch)
        elif not self.learner.step.programs:  # `initialize` may have had a smaller example.
            self.learner.evaluator.scale_to(whole_on_host(self.learner.shard(to_host(batch))))
        self.learner.advance(self.learner.shard(to_host(batch)))

    @outside_users_mesh
    def summarize(self) -> concurrent.futures.Future[Summary]:
        """Ends the logging window. It does not wait; the future gives CLU values by tag."""
        if not self.learner.has_state or not self.learner.step.window.steps:
            raise ValueError("There is no step to summarise. Call `step` first.")
        return self.learner.step.window.close()

    @outside_users_mesh
    def evaluate(self, batches: Iterable[Batch]) -> Summary:
        """Returns the metrics over all of `batches`, with `loss` on the training loss's scale."""
        state = self.train_state.averaged()
        with self.learner.step.window.paused("evaluate"):
            return self.learner.evaluator.evaluate(state, batches, lambda rows: None)
