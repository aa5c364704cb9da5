"""The Trainer, `train`, and hooks."""
