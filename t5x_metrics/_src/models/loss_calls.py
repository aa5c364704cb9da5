"""Calls a model's loss, and checks what it returns."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import clu.metrics
import jax
import jax.numpy as jnp

from t5x_metrics._src.base.trees import Batch, PyTree, as_float
from t5x_metrics._src.metrics.clu_internals import metrics_of
from t5x_metrics._src.metrics.layout import layout_of
from t5x_metrics._src.metrics.trees import split_collecting
from t5x_metrics._src.metrics.wide import widened
from t5x_metrics._src.models.protocol import Abilities


def call_loss(
    model: Abilities,
    params: PyTree,
    batch: Batch,
    rng: jax.Array | None,
    mutables: Mapping[str, PyTree],
    /,
    **offered: Any,
) -> tuple[jax.Array, dict[str, Any], dict[str, PyTree]]:
    """Returns the summed loss, the metrics and the new mutables. No `rng` means evaluation.

    The method gets those of the `offered` keywords, such as `step`, that it has arguments for.
    """
    args: tuple[Any, ...] = (params, batch, rng)
    method: Callable[..., Any] = model.model.loss_fn
    name = "loss_fn"
    if rng is None and model.eval_fn:
        name, method, args = "eval_fn", model.eval_fn, (params, batch)
    signature = inspect.signature(method)
    further = list(signature.parameters)[len(args) :]
    keywords = {key: value for key, value in offered.items() if key in further}
    if mutables:
        args += (mutables,)
        try:
            signature.bind(*args, **keywords)
        except TypeError:
            raise TypeError(
                f"The model has the mutable collections {list(mutables)}, but `{name}` takes no "
                "argument for them. Add one, before any such as `step`, or leave them out in "
                "`get_initial_variables`."
            ) from None
    result = method(*args, **keywords)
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
    return (
        as_float(loss),
        _check_metrics(metrics, rng is not None),
        _update_mutables(mutables, updated),
    )


def loss_divisor(model: Abilities, batch: Batch) -> jax.Array | None:
    divisor = model.loss_normalizer(batch) if model.loss_normalizer else None
    if divisor is not None and jnp.ndim(divisor):
        raise ValueError(f"`loss_normalizer` must return a scalar, not shape {jnp.shape(divisor)}.")
    return None if divisor is None else as_float(divisor)


def _check_metrics(metrics: Any, is_training: bool) -> dict[str, Any]:
    if isinstance(metrics, clu.metrics.Collection):
        metrics = metrics_of(metrics)
    if not isinstance(metrics, Mapping):
        raise TypeError(f"Metrics must be a dict or a Collection, not a {type(metrics).__name__}.")
    compiled, collecting = split_collecting(metrics)
    if collecting and is_training:
        raise ValueError(
            f"Metric {next(iter(collecting))!r} is a CollectingMetric, whose state grows with the "
            "data, so it cannot be compiled into the training step. Return it only in evaluation: "
            "from `eval_fn`, or from `loss_fn` where `dropout_rng` is None."
        )
    layout_of(compiled)  # Names any metric that cannot be compiled.
    return jax.tree.map(widened, dict(metrics))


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
