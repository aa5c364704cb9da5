"""The model protocol, the partitioner, the microbatched step, hooks and checkpoints."""

from t5x_metrics.training._actions import (
    ActionMode,
    BaseAction,
    EarlyStoppingAction,
    NonFiniteGuard,
    ProfilerAction,
    TerminateOnNanAction,
)
from t5x_metrics.training._model import Model
from t5x_metrics.training._partitioner import Partitioner
from t5x_metrics.training._run import TrainResult
from t5x_metrics.training._state import TrainState
from t5x_metrics.training._train import train
from t5x_metrics.training._trainer import Trainer
from t5x_metrics.training._weight_metrics import WeightMetricsComputer

__all__ = [
    "ActionMode",
    "BaseAction",
    "EarlyStoppingAction",
    "Model",
    "NonFiniteGuard",
    "Partitioner",
    "ProfilerAction",
    "TerminateOnNanAction",
    "TrainResult",
    "TrainState",
    "Trainer",
    "WeightMetricsComputer",
    "train",
]
