"""Fits a T5X model, which normalises its own loss, to the trainer's protocol."""

from collections.abc import Callable, Mapping
from typing import Any

from t5x_metrics._src.base.trees import Batch, PyTree
from t5x_metrics._src.interop.t5x import internals
from t5x_metrics._src.metrics.losses import LossTerm
from t5x_metrics._src.metrics.trees import is_step_metric
from t5x_metrics._src.models.protocol import abilities_of

_LOSS_TERMS = ("loss", "z_loss", "cross_ent_loss")


def adapt_model(model: Any) -> Any:
    """Moves a T5X model's loss normalisation to the whole batch. Any other model is returned as is.

    The commands and the plugin's trainer do this by themselves.

    >>> import t5x.models
    >>> model = t5x.models.DecoderOnlyModel(None, None, None, loss_normalizing_factor=64.0)
    >>> adapt_model(model).loss_normalizer({})
    64.0
    """
    # A `batch_loss_fn` sees the whole batch, and so normalises rightly by itself.
    if not internals.is_t5x_model(model) or abilities_of(model).batch_loss_fn:
        return model
    import t5x.losses

    return SummingModel(model, t5x.losses.get_loss_normalizing_factor_and_weights)


class SummingModel:
    """A T5X model whose loss is a sum, with its normalising factor as `loss_normalizer`.

    Args:
      model: it is copied, not changed.
      factor_and_weights: T5X's rule, from the factor's setting and a batch to both.
    """

    def __init__(self, model: Any, factor_and_weights: Callable[[Any, Batch], Any]) -> None:
        self._factor = internals.loss_factor(model)
        self._factor_and_weights = factor_and_weights
        self._model = internals.without_loss_factor(model)
        # T5X's own losses are sums. That of a subclass may be anything.
        is_stock = all(
            getattr(model, method).__module__ == "t5x.models" for method in ("loss_fn", "eval_fn")
        )
        self.loss_reduction = "sum" if is_stock else abilities_of(model).loss_reduction

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._model, name)

    def loss_normalizer(self, batch: Batch) -> Any:
        factor, _ = self._factor_and_weights(self._factor, batch)
        return factor

    def loss_fn(self, params: PyTree, batch: Batch, *rest: Any) -> Any:
        return _mark_terms(*self._model.loss_fn(params, self._weighted(batch), *rest))

    def eval_fn(self, params: PyTree, batch: Batch, *rest: Any) -> Any:
        return _mark_terms(*self._model.eval_fn(params, self._weighted(batch), *rest))

    def _weighted(self, batch: Batch) -> Batch:
        """`AVERAGE_PER_SEQUENCE` changes the weights too, row by row."""
        _, weights = self._factor_and_weights(self._factor, batch)
        return batch if weights is None else {**batch, "decoder_loss_weights": weights}


def _mark_terms(loss: Any, aux: Any) -> Any:
    """Has the parts of the loss logged on its scale. `aux` may be `(metrics, mutable state)`."""
    if isinstance(aux, Mapping):
        return loss, _with_loss_terms(aux)
    metrics, mutables = aux
    return loss, (_with_loss_terms(metrics), mutables)


def _with_loss_terms(metrics: Mapping[str, Any]) -> dict[str, Any]:
    marked = dict(metrics)
    for tag in _LOSS_TERMS:
        if is_step_metric(metrics.get(tag)):
            marked[tag] = LossTerm(total=metrics[tag].total)
    return marked
