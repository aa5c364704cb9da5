"""Moved to `data/tokenizers.py`."""

from t5x_metrics._src.data.tokenizers import SETTINGS_FILE, TEMPLATE_FILE, TokenizerJson
from t5x_metrics._src.data.tokenizers import TOKENIZER_FILE as FILE

__all__ = ["FILE", "SETTINGS_FILE", "TEMPLATE_FILE", "TokenizerJson"]
