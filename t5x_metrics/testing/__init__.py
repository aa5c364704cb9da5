"""Checks for the authors of metrics and models."""

from t5x_metrics.testing._check_metric import check_metric
from t5x_metrics.testing._check_microbatching import check_microbatching

__all__ = ["check_metric", "check_microbatching"]
