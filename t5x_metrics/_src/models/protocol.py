"""What the trainer needs of a model, and the checks on what a model returns."""

import inspect
from collections.abc import Mapping
from typing import Any, Protocol

import clu.metrics
import jax
import jax.numpy as jnp

from t5x_metrics._src.base.dtypes import as_float, widen_half
from t5x_metrics._src.base.trees import Batch, PyTree
from t5x_metrics._src.metrics.layout import layout_of


class Model(Protocol):
    """T5X's model protocol. A model needs these two methods, and no base class.

    Optional members:
      `loss_normalizer(batch)`: the divisor of the loss, evaluated once on the whole batch.
      `eval_fn(params, batch)`: as `loss_fn`, whose default it is with `dropout_rng=None`.
      `predict_batch`, `predict_batch_with_aux`, `score_batch`: for seqio's metrics.
      `FEATURE_CONVERTER_CLS`, `input_vocabulary`, `output_vocabulary`, `task_names`: for seqio.
      `takes_any_layout`: true if an encoder-decoder's results depend on neither the length of
        its rows nor their packing, which makes evaluation much faster.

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
        `(loss, (metrics, collections))`.
        """


def check_model(model: Any) -> None:
    if isinstance(model, type) or inspect.isfunction(model):
        raise TypeError(
            f"The model is {model.__name__} itself, not what it builds. "
            f"Call it: `{model.__name__}()`, or in gin `@{model.__name__}()`."
        )
    for method in ("get_initial_variables", "loss_fn"):
        if not callable(getattr(model, method, None)):
            hint = " In gin, is an `@` missing?" if isinstance(model, str) else ""
            raise TypeError(f"{model!r} is no model: it has no `{method}` method.{hint}")


def call_loss(
    model: Any, params: PyTree, batch: Batch, rng: jax.Array | None, mutables: Mapping[str, PyTree]
) -> tuple[jax.Array, dict[str, Any], dict[str, PyTree]]:
    """Returns the summed loss, the metrics and the new mutables. No `rng` means evaluation."""
    args: tuple[Any, ...] = (params, batch, rng)
    name = "loss_fn"
    if rng is None and hasattr(model, "eval_fn"):
        name, args = "eval_fn", (params, batch)
    method = getattr(model, name)
    if mutables:
        args += (mutables,)
        try:
            inspect.signature(method).bind(*args)
        except TypeError:
            raise TypeError(
                f"The model has the mutable collections {list(mutables)}, but `{name}` takes no "
                "argument for them. Add one, or leave them out in `get_initial_variables`."
            ) from None
    result = method(*args)
    if not (isinstance(result, tuple) and len(result) == 2):
        raise TypeError(f"`{name}` must return `(loss, metrics)`; the metrics may be `{{}}`.")
    loss, metrics = result
    if jnp.ndim(loss):
        raise ValueError(f"`{name}` returned a loss of shape {loss.shape}. Return its sum.")
    updated: Mapping[str, PyTree] = {}
    if mutables and isinstance(metrics, tuple):
        metrics, updated = metrics
    elif mutables and name == "loss_fn":
        raise TypeError("With mutable state, `loss_fn` must return `(loss, (metrics, state))`.")
    return as_float(loss), _check_metrics(metrics), _update_mutables(mutables, updated)


def loss_divisor(model: Any, batch: Batch) -> jax.Array | None:
    divisor = model.loss_normalizer(batch) if hasattr(model, "loss_normalizer") else None
    if divisor is not None and jnp.ndim(divisor):
        raise ValueError(f"`loss_normalizer` must return a scalar, not shape {divisor.shape}.")
    return None if divisor is None else as_float(divisor)


def _check_metrics(metrics: Any) -> dict[str, Any]:
    if isinstance(metrics, clu.metrics.Collection):
        metrics = {k: m for k, m in vars(metrics).items() if k != "_reduction_counter"}
    if not isinstance(metrics, Mapping):
        raise TypeError(f"Metrics must be a dict or a Collection, not a {type(metrics).__name__}.")
    layout_of(dict(metrics))  # Names any metric that cannot be compiled.
    return widen_half(dict(metrics))


def _update_mutables(old: Mapping[str, PyTree], updated: Mapping[str, PyTree]) -> dict[str, PyTree]:
    def types(tree: PyTree) -> dict[str, str]:
        leaves = jax.tree.leaves_with_path(jax.eval_shape(lambda: tree))
        return {jax.tree_util.keystr(path): f"{x.dtype}{list(x.shape)}" for path, x in leaves}

    new = {**old, **updated}
    before, after = types(old), types(new)
    for key in sorted(before | after):
        if before.get(key) != after.get(key):
            raise ValueError(
                f"The model's state {key} starts as {before.get(key, 'absent')}, but comes back "
                f"as {after.get(key, 'absent')}. Return it as `get_initial_variables` does."
            )
    return jax.tree.unflatten(jax.tree.structure(dict(old)), jax.tree.leaves(new))
