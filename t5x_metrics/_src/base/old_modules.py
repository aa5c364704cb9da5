"""The private modules of release 0.1, by whose names its pickles refer to classes and functions.

Each stands in `sys.modules` as an empty module, which imports a name only when it is asked for.
"""

import importlib
import sys
import types
from typing import Any

# By old module, its public names. `metrics._base.Metric` is `metrics.Metric`, wherever that lives.
_PUBLIC = {
    "cli._data": ["DataConfig"],
    "cli._eval": ["run_evaluation"],
    "cli._infer": ["run_inference"],
    "cli._main": ["main"],
    "cli._train": ["run_training"],
    "metrics._accumulator": ["Accumulator"],
    "metrics._base": ["Metric", "merged_by"],
    "metrics._classification": ["Accuracy", "ConfusionMatrix", "Perplexity", "TopKAccuracy"],
    "metrics._groups": ["by_group"],
    "metrics._histogram": ["Histogram"],
    "metrics._inputs": ["weigh"],
    "metrics._losses": ["AuxLosses", "LossTerm", "Named"],
    "metrics._running": ["Running"],
    "metrics._statistics": ["Average", "LastValue", "Max", "Min", "Std"],
    "metrics._sums": ["AveragePerStep", "Step", "StepsPerTime", "Sum", "Time", "TimeRate"],
    "metrics._trees": [
        "create_metrics_dict",
        "is_metric_obj",
        "is_time_metric",
        "set_step_metrics_num_steps",
        "set_time_metrics_duration",
        "shape_obj_to_defined_obj",
    ],
    "models._config": ["T5Config"],
    "models._export": ["export"],
    "models._model": ["T5Model"],
    "models._pretrained": ["load_config", "load_variables"],
    "reports._compare": ["compare"],
    "reports._report": ["write_report"],
    "summaries._aggregator": ["LogAggregator", "metrics_assign_group"],
    "summaries._jsonl": ["JsonlWriter"],
    "summaries._logger": ["create_logger"],
    "summaries._loss_saver": ["LossSaver"],
    "summaries._mlflow": ["MlflowWriter"],
    "summaries._multi": ["MultiWriter"],
    "summaries._tensorboard": ["TensorBoardWriter"],
    "summaries._terminal": ["TerminalWriter"],
    "summaries._wandb": ["WandbWriter"],
    "summaries._writer": ["Writer", "write_values"],
    "t5x_plugin._model": ["adapt_model"],
    "t5x_plugin._trainer": ["Trainer"],
    "tasks._batches": ["train_batches"],
    "tasks._evaluator": ["TaskEvaluator"],
    "tasks._text_tasks": ["file_task"],
    "tasks._vocabulary": ["load_vocabulary"],
    "testing._check_metric": ["check_metric"],
    "testing._check_microbatching": ["check_microbatching"],
    "training._actions": [
        "ActionMode",
        "BaseAction",
        "EarlyStoppingAction",
        "NonFiniteGuard",
        "ProfilerAction",
        "TerminateOnNanAction",
    ],
    "training._model": ["Model"],
    "training._partitioner": ["Partitioner"],
    "training._run": ["TrainResult"],
    "training._state": ["TrainState"],
    "training._train": ["train"],
    "training._trainer": ["Trainer"],
    "training._weight_metrics": ["WeightMetricsComputer"],
}
# The private classes that those objects hold, and where each is now under `_src`.
_PRIVATE = {
    "_support.files.LogFile": "base.files.LogFile",
    "metrics._histogram.Buckets": "metrics.histogram.Buckets",
    "metrics._layout.Entry": "metrics.layout.Entry",
    "metrics._layout.Layout": "metrics.layout.Layout",
    "metrics._layout.Slot": "metrics.layout.Slot",
    "models._network.T5": "models.t5.network.T5",
    "summaries._aggregator._Entry": "writers.aggregator.LogEntry",
}


def new_names() -> dict[str, str]:
    """Each full name of today, by the full name that a pickle of 0.1 has for it."""
    names = {f"t5x_metrics.{old}": f"t5x_metrics._src.{new}" for old, new in _PRIVATE.items()}
    for module, members in _PUBLIC.items():
        public_module = module.partition(".")[0]
        for member in members:
            names[f"t5x_metrics.{module}.{member}"] = f"t5x_metrics.{public_module}.{member}"
    return names


class _OldModule(types.ModuleType):
    def __getattr__(self, name: str) -> Any:
        new_name = _NEW_NAMES.get(f"{self.__name__}.{name}")
        if new_name is None:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        module, _, member = new_name.rpartition(".")
        return getattr(importlib.import_module(module), member)


def install() -> None:
    modules = {name.rpartition(".")[0] for name in _NEW_NAMES}
    modules.add("t5x_metrics._support")  # The one parent that is no public module.
    for module in modules:
        sys.modules.setdefault(module, _OldModule(module))


_NEW_NAMES = new_names()
