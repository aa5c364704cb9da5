"""Chooses among the kinds of data, and imports only the one that is needed."""

import importlib
import logging

from t5x_metrics._src.cli.data.config import DataConfig, has_files
from t5x_metrics._src.cli.data.own_batches import OwnBatches
from t5x_metrics._src.cli.data.protocol import Data
from t5x_metrics._src.models.protocol import Model, abilities_of

_logger = logging.getLogger(__name__)


def open_data(
    config: DataConfig, model: Model, checkpoint: str | None, *, through_seqio: bool = False
) -> Data:
    """Files go through seqio only if asked to, or if the model has a feature converter."""
    if not (has_files(config) or config.mixture_or_task_name):
        return OwnBatches(config, model)
    if has_files(config) and not through_seqio and abilities_of(model).feature_converter is None:
        from t5x_metrics._src.cli.data.files import Files

        _import_modules(config)
        return Files(config, model, checkpoint)
    _logger.info("Loading seqio and its tasks.")
    from t5x_metrics._src.cli.data.seqio_tasks import SeqioTasks

    _import_modules(config)  # After the adapter, which keeps their TensorFlow off the GPUs.
    return SeqioTasks(config, model, checkpoint)


def _import_modules(config: DataConfig) -> None:
    modules = config.mixture_or_task_module or []
    for module in [modules] if isinstance(modules, str) else modules:
        importlib.import_module(module)
