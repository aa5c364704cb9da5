"""Until the package imports `install` from its new home."""

from t5x_metrics._src.base.migration import install

__all__ = ["install"]
