"""Flags, gin, and the wiring of the `train` and `eval` commands."""

from t5x_metrics.cli._commands import run_evaluation, run_training
from t5x_metrics.cli._data import DataConfig
from t5x_metrics.cli._main import main

__all__ = ["DataConfig", "main", "run_evaluation", "run_training"]
