"""The names that callers have yet to import from their new home."""

from t5x_metrics._src.base.signals import Interrupted, Interrupts

__all__ = ["Interrupted", "Interrupts"]
