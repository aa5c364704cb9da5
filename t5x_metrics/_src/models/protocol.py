"""What the trainer needs of a model."""

import inspect
from collections.abc import Mapping
from typing import Protocol

import jax

from t5x_metrics._src.base.trees import Batch, PyTree


class Model(Protocol):
    """T5X's model protocol. A model needs these two methods, and no base class.

    Optional members:
      `loss_normalizer(batch)`: the divisor of the loss, evaluated once on the whole batch.
      `loss_reduction`: "sum" or "mean", how the loss combines over rows. Without it, that is
        checked on values before microbatches or an evaluation rely on it.
      `eval_fn(params, batch)`: as `loss_fn`, whose default it is with `dropout_rng=None`.
      `predict_batch`, `predict_batch_with_aux`, `score_batch`: for metrics of examples.
      `predict_and_score_batch(params, batch, length)`: `(predictions, aux, scores)` at once.
      `FEATURE_CONVERTER_CLS`, `input_vocabulary`, `output_vocabulary`, `task_names`: for seqio.
      `score_tokens(params, batch)`: each target token's log-probability, and whether it is the
        likeliest. A model that has it may list in `stop` the texts that end a prediction.
      `is_decoder_only`: true if it takes the batches of `DecoderModel`, whose context it gives as
        `config.max_length`. Otherwise it gets an encoder-decoder's.
      `takes_any_layout`: true if its results depend on neither the length of its rows nor their
        packing, which makes evaluation much faster.
      `trainable`: a regular expression, the default of the `Trainer`'s argument of that name.
      `new_parameters`: a regular expression for parameters that any checkpoint may lack.

    >>> import jax.numpy as jnp
    >>> class Scale:
    ...     def get_initial_variables(self, rng, input_shapes, input_types):
    ...         return {"params": {"w": jnp.ones(())}}
    ...
    ...     def loss_fn(self, params, batch, dropout_rng):
    ...         return ((params["w"] * batch["x"] - batch["y"]) ** 2).sum(), {}
    >>> model: Model = Scale()
    """

    def get_initial_variables(
        self, rng: jax.Array, input_shapes: PyTree, input_types: PyTree
    ) -> Mapping[str, PyTree]:
        """Returns `params`, optionally `params_axes`, and any mutable collections."""

    def loss_fn(
        self, params: PyTree, batch: Batch, dropout_rng: jax.Array | None
    ) -> tuple[jax.Array, PyTree]:
        """Returns the loss, summed over examples, and a dict of metrics.

        With mutable collections it takes them as a fourth argument, and returns
        `(loss, (metrics, collections))`. An argument `step` gets the number of steps taken.
        """


def check_model(model: object) -> None:
    if isinstance(model, type) or inspect.isfunction(model):
        raise TypeError(
            f"The model is {model.__name__} itself, not what it builds. "
            f"Call it: `{model.__name__}()`, or in gin `@{model.__name__}()`."
        )
    for method in ("get_initial_variables", "loss_fn"):
        if not callable(getattr(model, method, None)):
            hint = " In gin, is an `@` missing?" if isinstance(model, str) else ""
            raise TypeError(f"{model!r} is no model: it has no `{method}` method.{hint}")
