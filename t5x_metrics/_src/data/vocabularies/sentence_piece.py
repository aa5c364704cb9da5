"""Moved to `data/tokenizers.py`."""

from t5x_metrics._src.data.tokenizers import ADDED_FILE, SENTINEL, SentencePiece
from t5x_metrics._src.data.tokenizers import PIECES_FILE as FILE

__all__ = ["ADDED_FILE", "FILE", "SENTINEL", "SentencePiece"]
