"""The adapter into T5X itself, which is no dependency."""

from etils import epy

with epy.lazy_api_imports(globals()):
    from t5x_metrics._src.interop.t5x.models import adapt_model
    from t5x_metrics._src.interop.t5x.trainer import Trainer

__all__ = ["Trainer", "adapt_model"]
