"""Wires the step to a model, an optimiser and a mesh."""

import concurrent.futures
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, final

import jax
import optax

from t5x_metrics._src.base.arguments import require_count, require_instance, require_number
from t5x_metrics._src.base.batches import signature, to_host
from t5x_metrics._src.base.trees import Batch, PyTree
from t5x_metrics._src.evaluation.by_loss import LossEvaluator
from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.models.abilities import abilities_of
from t5x_metrics._src.models.protocol import Model, check_model
from t5x_metrics._src.sharding.partitioner import Partitioner
from t5x_metrics._src.step.flops import known_peak_flops
from t5x_metrics._src.step.optax_optimizer import OptaxOptimizer
from t5x_metrics._src.step.state import TrainState
from t5x_metrics._src.step.state_factory import StateFactory
from t5x_metrics._src.step.train_step import StepConfig, StepMetrics, accumulate, train_step
from t5x_metrics._src.step.weight_metrics import WeightMetricsComputer
from t5x_metrics._src.step.window import Window


@final  # `train` runs the compiled step itself, so it would pass over an override.
class Trainer:
    """One compiled, donated step that loops over microbatches and carries the metrics.

    Pass it to `train` for a whole run, or call `step` and `summarize` from a loop of your own.

    Args:
      model: follows the `Model` protocol.
      optimizer: an optax function that takes `learning_rate`. A ready
        `optax.GradientTransformation` works too, but its rate cannot be logged.
      learning_rate: a number, or a schedule: a function of the number of steps taken.
      max_grad_norm: clips the whole batch's gradient to this global norm.
      num_microbatches: how many parts of a batch to differentiate in turn, to save memory.
      partitioner: by default data parallelism over all devices.
      seed: of the initial parameters and of dropout.
      weight_metrics_computer: adds statistics of each parameter.
      peak_flops: one device's FLOP/s, for utilisation; known for common GPUs and TPUs.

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
        optimizer: Callable[..., Any] | optax.GradientTransformation = optax.adamw,
        learning_rate: float | Callable[[jax.Array], Any] | None = None,
        max_grad_norm: float | None = None,
        num_microbatches: int | None = 1,
        partitioner: Partitioner | None = None,
        seed: int = 0,
        weight_metrics_computer: WeightMetricsComputer | None = None,
        peak_flops: float | None = None,
    ) -> None:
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
        self._seed = seed
        self._optimizer = OptaxOptimizer(optimizer, learning_rate, max_grad_norm)
        self._weight_metrics_computer = weight_metrics_computer
        self._peak_flops = peak_flops or known_peak_flops(self.partitioner.mesh.devices.flat[0])
        self._evaluator = LossEvaluator(abilities_of(model), self.partitioner)
        self._state: TrainState | None = None

    @property
    def train_state(self) -> TrainState:
        """The current state. The next step donates its arrays, so copy what you want to keep."""
        if self._state is None:
            raise ValueError("The trainer has no state yet. Call `initialize` or `step` first.")
        return self._state

    def initialize(self, batch: Batch, variables: Mapping[str, PyTree] | None = None) -> None:
        """Creates the state for batches like this one, from `{"params": ...}` or at random."""
        self._trace(self._shard(to_host(batch)))
        self._create_state(variables)

    def step(self, batch: Batch) -> None:
        """Dispatches one step on this process's shard of a batch. It does not wait."""
        if self._state is None:
            self.initialize(batch)
        self._dispatch(self._shard(to_host(batch)))

    def summarize(self) -> concurrent.futures.Future[Summary]:
        """Ends the logging window. It does not wait; the future gives CLU values by tag."""
        if self._state is None or not self._window.steps:
            raise ValueError("There is no step to summarise. Call `step` first.")
        return self._window.close()

    def evaluate(self, batches: Iterable[Batch]) -> Summary:
        """Returns the metrics over all of `batches`, with `loss` per real token or example."""
        state = self.train_state
        with self._window.paused("evaluate"):
            return self._evaluator.evaluate(state, batches, lambda rows: None)

    def _shard(self, batch: Batch) -> Batch:
        return self.partitioner.placement.shard_batch(batch, self.num_microbatches)

    def _trace(self, batch: Batch, skip_non_finite: bool = False) -> None:
        """Finds every shape, and so most mistakes, without compiling the model."""
        self._states = StateFactory(self.model, batch, self.partitioner, self._optimizer)
        config = StepConfig(
            model=abilities_of(self.model),
            optimizer=self._optimizer,
            num_microbatches=self.num_microbatches,
            # Key 0 of the seed is left to the parameters.
            rng_at=lambda step: jax.random.fold_in(jax.random.PRNGKey(self._seed), step + 1),
            weight_metrics_computer=self._weight_metrics_computer,
            peak_flops=self._peak_flops,
            batch_sharding=self.partitioner.placement.batch_sharding,
            param_shardings=self._states.shardings.params,
            skip_non_finite=skip_non_finite,
        )
        self._train_step = jax.jit(functools.partial(train_step, config))
        with self.partitioner.placement.tracing():
            _, metrics = jax.eval_shape(self._train_step, self._states.abstract, batch)
        self._window = Window(metrics, self.partitioner.placement.replicated)
        self._compiled: dict[Any, Any] = {}

    def _create_state(self, variables: Mapping[str, PyTree] | None) -> None:
        self._state = jax.block_until_ready(self._states.create(self._seed, variables))

    def _dispatch(self, batch: Batch) -> None:
        key = signature(batch)
        if key not in self._compiled:
            with self._window.paused("compilation"):
                self._compiled[key] = self._compile(batch)
        self._window.begin_step()
        self._state, *outputs = self._compiled[key](self._state, self._window.accumulators, batch)
        self._window.end_step(*outputs)

    def _compile(self, batch: Batch) -> Any:
        def step(state: TrainState, window: StepMetrics, batch: Batch) -> Any:
            state, metrics = self._train_step(state, batch)
            return state, accumulate(window, metrics), metrics.work["non_finite"].count

        replicated = self.partitioner.placement.replicated
        shardings = self._states.shardings, replicated, replicated
        with self.partitioner.placement.tracing():
            jitted = jax.jit(step, donate_argnums=(0, 1), out_shardings=shardings)
            return jitted.lower(self._states.abstract, self._window.accumulators, batch).compile()
