"""T5X's trainer, models and hooks."""
