"""Moved to `data/tokenizers.py`."""

from t5x_metrics._src.data.tokenizers import vocabulary_file, vocabulary_from

__all__ = ["vocabulary_file", "vocabulary_from"]
