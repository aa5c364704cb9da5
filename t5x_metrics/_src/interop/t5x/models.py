"""Fits a T5X model, which normalises its own loss, to the trainer's protocol."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from t5x_metrics._src.base.trees import Batch, PyTree
from t5x_metrics._src.metrics.losses import LossTerm
from t5x_metrics._src.metrics.trees import is_step_metric

_LOSS_TERMS = ("loss", "z_loss", "cross_ent_loss")


def is_t5x_model(model: Any) -> bool:
    is_t5xs = any(cls.__module__ == "t5x.models" for cls in type(model).__mro__)
    return is_t5xs and hasattr(model, "_loss_normalizing_factor")


class SummingModel:
    """A T5X model whose loss is a sum, with its normalising factor as `loss_normalizer`.

    Args:
      model: it is copied, not changed.
      factor_and_weights: T5X's rule, from the factor's setting and a batch to both.
    """

    def __init__(self, model: Any, factor_and_weights: Callable[[Any, Batch], Any]) -> None:
        self._factor, self._factor_and_weights = model._loss_normalizing_factor, factor_and_weights
        self._model = copy.copy(model)
        self._model._loss_normalizing_factor = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._model, name)

    def loss_normalizer(self, batch: Batch) -> Any:
        return self._factor_and_weights(self._factor, batch)[0]

    def loss_fn(self, params: PyTree, batch: Batch, *rest: Any) -> Any:
        return _mark_terms(*self._model.loss_fn(params, self._weighted(batch), *rest))

    def eval_fn(self, params: PyTree, batch: Batch, *rest: Any) -> Any:
        return _mark_terms(*self._model.eval_fn(params, self._weighted(batch), *rest))

    def _weighted(self, batch: Batch) -> Batch:
        """`AVERAGE_PER_SEQUENCE` changes the weights too, row by row."""
        _, weights = self._factor_and_weights(self._factor, batch)
        return batch if weights is None else {**batch, "decoder_loss_weights": weights}


def _mark_terms(loss: Any, metrics: Any) -> Any:
    if not isinstance(metrics, Mapping):  # `(metrics, mutable state)`.
        return loss, (_mark_terms(loss, metrics[0])[1], metrics[1])
    terms = {
        k: LossTerm(total=metrics[k].total) for k in _LOSS_TERMS if is_step_metric(metrics.get(k))
    }
    return loss, {**metrics, **terms}
