"""T5X's trainer and models."""
