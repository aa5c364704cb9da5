"""Moved to `answers.py`."""

from t5x_metrics._src.evaluation.answers import TextExamples

__all__ = ["TextExamples"]
