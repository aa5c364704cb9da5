"""Flags, gin, and the wiring of the commands."""

from t5x_metrics.cli._data import DataConfig
from t5x_metrics.cli._eval import run_evaluation
from t5x_metrics.cli._infer import run_inference
from t5x_metrics.cli._main import main
from t5x_metrics.cli._train import run_training

__all__ = ["DataConfig", "main", "run_evaluation", "run_inference", "run_training"]
