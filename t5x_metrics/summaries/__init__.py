"""From metrics to the screen and to disk."""

from t5x_metrics.summaries._aggregator import LogAggregator, metrics_assign_group
from t5x_metrics.summaries._jsonl import JsonlWriter
from t5x_metrics.summaries._logger import create_logger
from t5x_metrics.summaries._loss_saver import LossSaver
from t5x_metrics.summaries._mlflow import MlflowWriter
from t5x_metrics.summaries._multi import MultiWriter
from t5x_metrics.summaries._tensorboard import TensorBoardWriter
from t5x_metrics.summaries._terminal import TerminalWriter
from t5x_metrics.summaries._wandb import WandbWriter
from t5x_metrics.summaries._writer import Writer, write_values

__all__ = [
    "JsonlWriter",
    "LogAggregator",
    "LossSaver",
    "MlflowWriter",
    "MultiWriter",
    "TensorBoardWriter",
    "TerminalWriter",
    "WandbWriter",
    "Writer",
    "create_logger",
    "metrics_assign_group",
    "write_values",
]
