"""The adapter into T5X itself. The only part that imports t5x, which is no dependency."""

from t5x_metrics.t5x_plugin._model import adapt_model
from t5x_metrics.t5x_plugin._trainer import Trainer

__all__ = ["Trainer", "adapt_model"]
