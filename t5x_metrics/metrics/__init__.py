"""Values that merge, and the Accumulator. Pure: no files, clocks, threads or gin."""

from t5x_metrics.metrics._accumulator import Accumulator
from t5x_metrics.metrics._base import Metric, merged_by
from t5x_metrics.metrics._classification import Accuracy, ConfusionMatrix, Perplexity, TopKAccuracy
from t5x_metrics.metrics._groups import by_group
from t5x_metrics.metrics._histogram import Histogram
from t5x_metrics.metrics._inputs import weigh
from t5x_metrics.metrics._losses import AuxLosses, LossTerm, Named
from t5x_metrics.metrics._running import Running
from t5x_metrics.metrics._statistics import Average, LastValue, Max, Min, Std
from t5x_metrics.metrics._sums import (
    AveragePerStep,
    Scalar,
    Step,
    StepsPerTime,
    Sum,
    Time,
    TimeRate,
)
from t5x_metrics.metrics._trees import (
    MetricsMap,
    create_metrics_dict,
    is_metric_obj,
    is_time_metric,
    set_step_metrics_num_steps,
    set_time_metrics_duration,
    shape_obj_to_defined_obj,
)

__all__ = [
    "Accumulator",
    "Accuracy",
    "AuxLosses",
    "Average",
    "AveragePerStep",
    "ConfusionMatrix",
    "Histogram",
    "LastValue",
    "LossTerm",
    "Max",
    "Metric",
    "MetricsMap",
    "Min",
    "Named",
    "Perplexity",
    "Running",
    "Scalar",
    "Std",
    "Step",
    "StepsPerTime",
    "Sum",
    "Time",
    "TimeRate",
    "TopKAccuracy",
    "by_group",
    "create_metrics_dict",
    "is_metric_obj",
    "is_time_metric",
    "merged_by",
    "set_step_metrics_num_steps",
    "set_time_metrics_duration",
    "shape_obj_to_defined_obj",
    "weigh",
]
