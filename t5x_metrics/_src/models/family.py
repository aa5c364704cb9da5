"""Moved to `families.py` and `hub.py`."""

from t5x_metrics._src.models.families import Family
from t5x_metrics._src.models.hub import GENERATION, Description

__all__ = ["GENERATION", "Description", "Family"]
