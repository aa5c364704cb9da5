"""Exact metrics, logging and training for JAX.

The names of `metrics`, `summaries` and `training` are here too. Each loads on first use.
"""

from etils import epy

from t5x_metrics._src.base.old_modules import install as _install_old_modules

_install_old_modules()

with epy.lazy_api_imports(globals()):
    from t5x_metrics import metrics, summaries, training  # noqa: F401
    from t5x_metrics._src.interop.t5x.hooks import train
    from t5x_metrics._src.loop.hooks.base import ActionMode, BaseAction
    from t5x_metrics._src.loop.hooks.early_stopping import EarlyStoppingAction
    from t5x_metrics._src.loop.hooks.non_finite_guard import NonFiniteGuard
    from t5x_metrics._src.loop.hooks.profiler import ProfilerAction
    from t5x_metrics._src.loop.hooks.terminate_on_nan import TerminateOnNanAction
    from t5x_metrics._src.loop.run import TrainResult
    from t5x_metrics._src.loop.trainer import Trainer
    from t5x_metrics._src.metrics.accumulator import Accumulator
    from t5x_metrics._src.metrics.base import Metric, merged_by
    from t5x_metrics._src.metrics.classification import (
        Accuracy,
        ConfusionMatrix,
        Perplexity,
        TopKAccuracy,
    )
    from t5x_metrics._src.metrics.groups import by_group
    from t5x_metrics._src.metrics.histogram import Histogram
    from t5x_metrics._src.metrics.inputs import weigh
    from t5x_metrics._src.metrics.losses import AuxLosses, LossTerm, Named
    from t5x_metrics._src.metrics.running import Running
    from t5x_metrics._src.metrics.statistics import Average, LastValue, Max, Min, Std
    from t5x_metrics._src.metrics.sums import (
        AveragePerStep,
        Scalar,
        Step,
        StepsPerTime,
        Sum,
        Time,
        TimeRate,
    )
    from t5x_metrics._src.metrics.trees import (
        MetricsMap,
        create_metrics_dict,
        is_metric_obj,
        is_time_metric,
        set_step_metrics_num_steps,
        set_time_metrics_duration,
        shape_obj_to_defined_obj,
    )
    from t5x_metrics._src.models.protocol import Model
    from t5x_metrics._src.sharding.partitioner import Partitioner
    from t5x_metrics._src.step.state import TrainState
    from t5x_metrics._src.step.weight_metrics import WeightMetricsComputer
    from t5x_metrics._src.writers.aggregator import LogAggregator, metrics_assign_group
    from t5x_metrics._src.writers.jsonl import JsonlWriter
    from t5x_metrics._src.writers.logger import create_logger
    from t5x_metrics._src.writers.loss_saver import LossSaver
    from t5x_metrics._src.writers.mlflow import MlflowWriter
    from t5x_metrics._src.writers.multi import MultiWriter
    from t5x_metrics._src.writers.tensorboard import TensorBoardWriter
    from t5x_metrics._src.writers.terminal import TerminalWriter
    from t5x_metrics._src.writers.wandb import WandbWriter
    from t5x_metrics._src.writers.writer import Writer, write_values

__all__ = [
    "Accumulator",
    "Accuracy",
    "ActionMode",
    "AuxLosses",
    "Average",
    "AveragePerStep",
    "BaseAction",
    "ConfusionMatrix",
    "EarlyStoppingAction",
    "Histogram",
    "JsonlWriter",
    "LastValue",
    "LogAggregator",
    "LossSaver",
    "LossTerm",
    "Max",
    "Metric",
    "MetricsMap",
    "Min",
    "MlflowWriter",
    "Model",
    "MultiWriter",
    "Named",
    "NonFiniteGuard",
    "Partitioner",
    "Perplexity",
    "ProfilerAction",
    "Running",
    "Scalar",
    "Std",
    "Step",
    "StepsPerTime",
    "Sum",
    "TensorBoardWriter",
    "TerminalWriter",
    "TerminateOnNanAction",
    "Time",
    "TimeRate",
    "TopKAccuracy",
    "TrainResult",
    "TrainState",
    "Trainer",
    "WandbWriter",
    "WeightMetricsComputer",
    "Writer",
    "by_group",
    "create_logger",
    "create_metrics_dict",
    "is_metric_obj",
    "is_time_metric",
    "merged_by",
    "metrics_assign_group",
    "set_step_metrics_num_steps",
    "set_time_metrics_duration",
    "shape_obj_to_defined_obj",
    "train",
    "weigh",
    "write_values",
]
