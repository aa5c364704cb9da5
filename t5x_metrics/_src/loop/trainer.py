"""The Trainer: it wires the step to a model, an optimiser and a mesh, and holds the state."""

import concurrent.futures
import dataclasses
import functools
import logging
from collections.abc import Iterable, Mapping
from typing import final

import jax
import optax
from jax.tree_util import Partial

from t5x_metrics._src.base.arguments import (
    require_count,
    require_instance,
    require_number,
    require_pattern,
)
from t5x_metrics._src.base.batches import to_host
from t5x_metrics._src.base.processes import gather
from t5x_metrics._src.base.trees import Batch, PyTree, by_name, matching
from t5x_metrics._src.evaluation.by_loss import LossEvaluator
from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.models.protocol import Model, abilities_of, check_model
from t5x_metrics._src.sharding.partitioner import Partitioner
from t5x_metrics._src.sharding.placement import outside_users_mesh
from t5x_metrics._src.step.compiled import CompiledStep, MeshCompiler
from t5x_metrics._src.step.flops import known_peak_flops
from t5x_metrics._src.step.loss_form import LossForm
from t5x_metrics._src.step.loss_probes import form_for_microbatches, whole_on_host
from t5x_metrics._src.step.optax_optimizer import OptaxChoice, OptaxOptimizer, with_weight_decay
from t5x_metrics._src.step.schedules import LearningRate, NamedSchedule
from t5x_metrics._src.step.state import TrainState
from t5x_metrics._src.step.state_factory import StateFactory
from t5x_metrics._src.step.train_step import Schedules, StepConfig, StepMetrics, train_step
from t5x_metrics._src.step.weight_metrics import WeightMetricsComputer

_logger = logging.getLogger(__name__)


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
        # How the run is made. A job adds to both, as its `train_fn` need pass on nothing else.
        self.arguments = {name: value for name, value in locals().items() if name != "self"}
        self.files: dict[str, bytes] = {}  # By their names in the run's folder.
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
        self.abilities = abilities_of(model)
        if gradient_noise and self.abilities.batch_loss_fn:
            raise ValueError(
                "`gradient_noise` needs microbatches whose gradients are independent, but "
                f"{self.abilities.name}'s `batch_loss_fn` joins them. Leave `gradient_noise` out."
            )
        if trainable is not None:
            require_pattern("trainable", trainable)
            self.abilities = dataclasses.replace(self.abilities, trainable=trainable)
        self.rate_schedule: NamedSchedule | None = None  # It may need the run's length.
        if warmup_steps is not None or lr_schedule is not None:
            self.rate_schedule = NamedSchedule(learning_rate, lr_schedule, warmup_steps)
        if weight_decay is not None:
            optimizer = with_weight_decay(optimizer, weight_decay)
        rate = self.rate_schedule or learning_rate
        self.optimizer = OptaxOptimizer(optimizer, rate, max_grad_norm)
        self.evaluator = LossEvaluator(
            self.abilities, self.partitioner, seed, self.num_microbatches
        )
        self.ema_decay = ema_decay
        self.has_state = False
        self._seed = seed
        self._weight_metrics_computer = weight_metrics_computer
        self._peak_flops = peak_flops or known_peak_flops(self.partitioner.mesh.devices.flat[0])
        self._new_parameters = new_parameters
        self._gradient_noise = gradient_noise

    @property
    def train_state(self) -> TrainState:
        """The current state. The next step donates its arrays, so copy what you want to keep."""
        if not self.has_state:
            raise ValueError("The trainer has no state yet. Call `initialize` or `step` first.")
        return self._state

    @outside_users_mesh
    def initialize(self, batch: Batch, variables: Mapping[str, PyTree] | None = None) -> None:
        """Creates the state for batches like this one, from `{"params": ...}` or at random."""
        self.trace(self._global(batch))
        self.create_state(variables)

    @outside_users_mesh
    def step(self, batch: Batch) -> None:
        """Dispatches one step on this process's shard of a batch. It does not wait."""
        if not self.has_state:
            self.initialize(batch)
        elif not self.compiled.programs:  # `initialize` may have had a smaller example.
            self.evaluator.scale_to(whole_on_host(self._global(batch)))
        self.advance(self._global(batch))

    @outside_users_mesh
    def summarize(self) -> concurrent.futures.Future[Summary]:
        """Ends the logging window. It does not wait; the future gives CLU values by tag."""
        if not self.has_state or not self.compiled.window.steps:
            raise ValueError("There is no step to summarise. Call `step` first.")
        return self.compiled.window.close()

    @outside_users_mesh
    def evaluate(self, batches: Iterable[Batch]) -> Summary:
        """Returns the metrics over all of `batches`, with `loss` on the training loss's scale."""
        state = self.train_state.averaged()
        with self.compiled.window.paused("evaluate"):
            return self.evaluator.evaluate(state, batches, lambda rows: None)

    # `train` has global batches already, and may restore a state, so it calls these parts itself.

    def trace(self, batch: Batch, *, skip_non_finite: bool = False) -> None:
        """Builds `states` and `compiled` for global batches like this one, without compiling.

        :meta private:
        """
        _check_scalars(batch)
        placement, trainable = self.partitioner.placement, self.abilities.trainable
        self.states = StateFactory(
            self.model,
            batch,
            self.partitioner,
            self.optimizer,
            trainable=trainable,
            new_parameters=self._new_parameters,
            averages=self.ema_decay is not None,
        )
        self._first_batch = whole_on_host(batch)
        self.evaluator.scale_to(self._first_batch)
        self._config = StepConfig(
            model=self.abilities,
            optimizer=self.optimizer,
            num_microbatches=self.num_microbatches,
            weight_metrics_computer=self._weight_metrics_computer,
            peak_flops=self._peak_flops,
            batch_sharding=placement.batch_sharding,
            param_shardings=self.states.shardings.params,
            skip_non_finite=skip_non_finite,
            ema_decay=self.ema_decay,
            gradient_noise=self._gradient_noise,
            loss_form=LossForm.declared_by(self.abilities),
        )
        abstract = self.states.abstract
        if trainable is not None:
            trained = matching(trainable, abstract.params)
            _logger.info("Training %s of %s parameters.", _count(trained), _count(abstract.params))
        # They go in beside the batch, so that one program serves any seed and learning rate.
        schedules = Schedules(Partial(_dropout_key, self._seed), self.optimizer.schedule())
        self._schedules = placement.replicate(schedules)
        self.compiled: CompiledStep[TrainState] = CompiledStep(
            functools.partial(_step, self._config),
            MeshCompiler(placement, abstract),
            abstract,
            (self._schedules, batch),
        )

    def create_state(self, variables: Mapping[str, PyTree] | None) -> None:
        """Starts from step 0. Call `trace` first.

        :meta private:
        """
        self.start_from(jax.block_until_ready(self.states.create(self._seed, variables)))

    def start_from(self, state: TrainState) -> None:
        """Microbatches need the loss's form, which takes values to find unless it is declared.

        :meta private:
        """
        if self.num_microbatches > 1 and self.abilities.loss_reduction is None:
            placement = self.partitioner.placement
            with placement.tracing():
                form = form_for_microbatches(
                    self.abilities,
                    state,
                    self._first_batch,
                    self.num_microbatches,
                    placement.batch_sharding,
                )
            if form != self._config.loss_form:
                self._config = dataclasses.replace(self._config, loss_form=form)
                self.compiled.replace_step(functools.partial(_step, self._config))
        trained = matching(self.abilities.trainable, state.params)
        self.optimizer_settings = self.optimizer.settings(trained, state.opt_state)
        self._state, self.has_state = state, True

    def advance(self, batch: Batch) -> None:
        """Dispatches one step on a global batch.

        :meta private:
        """
        self._state = self.compiled(self._state, (self._schedules, batch))

    def _global(self, shard: Batch) -> Batch:
        return self.partitioner.placement.shard_batch(to_host(shard), self.num_microbatches)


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
