"""Comparisons, tables and reports, from the folders of runs."""

from etils import epy

with epy.lazy_api_imports(globals()):
    from t5x_metrics._src.reports.compare import WorseError, compare
    from t5x_metrics._src.reports.report import write_report
    from t5x_metrics._src.reports.table import table

__all__ = ["WorseError", "compare", "table", "write_report"]
