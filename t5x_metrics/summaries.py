"""From metrics to the screen and to disk."""

from etils import epy

with epy.lazy_api_imports(globals()):
    from t5x_metrics._src.writers.aggregator import LogAggregator, metrics_assign_group
    from t5x_metrics._src.writers.jsonl import JsonlWriter
    from t5x_metrics._src.writers.loss_saver import LossSaver
    from t5x_metrics._src.writers.mlflow import MlflowWriter
    from t5x_metrics._src.writers.multi import MultiWriter, create_logger
    from t5x_metrics._src.writers.tensorboard import TensorBoardWriter
    from t5x_metrics._src.writers.terminal import TerminalWriter
    from t5x_metrics._src.writers.wandb import WandbWriter
    from t5x_metrics._src.writers.writer import Writer, write_values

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
