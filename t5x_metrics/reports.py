"""Comparisons and reports, from the folders of runs."""

from etils import epy

with epy.lazy_api_imports(globals()):
    from t5x_metrics._src.reports.compare import compare
    from t5x_metrics._src.reports.report import write_report

__all__ = ["compare", "write_report"]
