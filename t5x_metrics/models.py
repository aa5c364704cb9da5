"""The built-in models, and their checkpoints."""

from etils import epy

with epy.lazy_api_imports(globals()):
    from t5x_metrics._src.evaluation.loaded import load
    from t5x_metrics._src.models.checkpoints import load_config, load_variables
    from t5x_metrics._src.models.decoder.config import DecoderConfig
    from t5x_metrics._src.models.decoder.model import DecoderModel
    from t5x_metrics._src.models.export import export
    from t5x_metrics._src.models.t5.config import T5Config
    from t5x_metrics._src.models.t5.model import T5Model

__all__ = [
    "DecoderConfig",
    "DecoderModel",
    "T5Config",
    "T5Model",
    "export",
    "load",
    "load_config",
    "load_variables",
]
