"""T5X's models under our protocol."""

from typing import Any

import t5x.losses

from t5x_metrics._src.interop.t5x.models import SummingModel, is_t5x_model


def adapt_model(model: Any) -> Any:
    """Moves a T5X model's loss normalisation to the whole batch. Any other model is returned as is.

    The commands and the plugin's trainer do this by themselves.

    >>> import t5x.models
    >>> model = t5x.models.DecoderOnlyModel(None, None, None, loss_normalizing_factor=64.0)
    >>> adapt_model(model).loss_normalizer({})
    64.0
    """
    rule = t5x.losses.get_loss_normalizing_factor_and_weights
    return SummingModel(model, rule) if is_t5x_model(model) else model
