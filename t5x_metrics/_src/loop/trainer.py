"""The public face of a `Learner`: its checked settings, and steps for a loop of one's own."""

import concurrent.futures
import dataclasses
from collections.abc import Iterable, Mapping
from typing import final

import optax

from t5x_metrics._src.base.arguments import (
    require_count,
    require_instance,
    require_number,
    require_pattern,
)
from t5x_metrics._src.base.batches import to_host
from t5x_metrics._src.base.trees import Batch, PyTree
from t5x_metrics._src.loop.learner import Learner
from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.models.protocol import Model, abilities_of, check_model
from t5x_metrics._src.sharding.partitioner import Partitioner
from t5x_metrics._src.sharding.placement import outside_users_mesh
from t5x_metrics._src.step.flops import known_peak_flops
from t5x_metrics._src.step.loss_probes import whole_on_host
from t5x_metrics._src.step.optax_optimizer import OptaxChoice, OptaxOptimizer, with_weight_decay
from t5x_metrics._src.step.schedules import LearningRate, NamedSchedule
from t5x_metrics._src.step.state import TrainState
from t5x_metrics._src.step.weight_metrics import WeightMetricsComputer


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
