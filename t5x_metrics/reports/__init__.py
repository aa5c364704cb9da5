"""Reads run folders: a paired comparison of two, and an HTML report of any number."""

from t5x_metrics.reports._compare import compare
from t5x_metrics.reports._report import write_report

__all__ = ["compare", "write_report"]
