"""The names that callers have yet to drop."""

from t5x_metrics._src.loop.epochs import Endless, EpochReader

Passes = EpochReader
__all__ = ["Endless", "Passes"]
