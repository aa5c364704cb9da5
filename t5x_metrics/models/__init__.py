"""The reference T5: network, loss, decoding and pretrained weights."""

from t5x_metrics.models._config import T5Config
from t5x_metrics.models._export import export
from t5x_metrics.models._model import T5Model
from t5x_metrics.models._pretrained import load_config, load_variables

__all__ = ["T5Config", "T5Model", "export", "load_config", "load_variables"]
