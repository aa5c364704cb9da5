"""From metrics to the screen and to disk."""

from etils import epy

with epy.lazy_api_imports(globals()):
    from t5x_metrics._src.writers.aggregator import LogAggregator, LossSaver, metrics_assign_group
    from t5x_metrics._src.writers.jsonl import JsonlWriter
    from t5x_metrics._src.writers.multi import MultiWriter, create_logger
    from t5x_metrics._src.writers.tensorboard import TensorBoardWriter
    from t5x_metrics._src.writers.terminal import TerminalWriter
    from t5x_metrics._src.writers.trackers import MlflowWriter, WandbWriter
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
