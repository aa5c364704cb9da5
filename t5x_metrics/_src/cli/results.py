"""What `eval`, `infer` and `score` share: what their results are of, and reading a checkpoint."""

import logging
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from t5x_metrics._src.base.files import is_local
from t5x_metrics._src.base.processes import gather, on_first_process
from t5x_metrics._src.base.trees import PyTree
from t5x_metrics._src.cli.data.config import DataConfig
from t5x_metrics._src.cli.data.tasks import settings_by_task
from t5x_metrics._src.interop.gin.files import config_text
from t5x_metrics._src.models.checkpoints import Checkpoint, open_checkpoint
from t5x_metrics._src.models.digest import as_setting, settings_of
from t5x_metrics._src.models.protocol import Model, abilities_of
from t5x_metrics._src.runs.config import bindings_of, resolved
from t5x_metrics._src.runs.results import Subject
from t5x_metrics._src.sharding.partitioner import Partitioner

_logger = logging.getLogger(__name__)
_OUR_BINDING = re.compile(r"(.*/)?(t5x_metrics\.)?(cli|models|summaries|training)\..*|\w+")
_PLACE = re.compile(r"%(CHECKPOINT_PATH|\w+_DIR)")
_OF_NO_TASK = ("train_file", "train_batches", "eval_batches", "eval_tasks")


def open_on_all_processes(path: str) -> Checkpoint:
    """A live run's latest step is process 0's. A hub model is in each host's own cache."""
    own = open_checkpoint(path)
    return on_first_process(lambda: own) if own.step else own


def model_settings(model: Model, partitioner: Partitioner) -> dict[str, Any]:
    """With what gin gives to the user's own functions, which no attribute of the model shows."""
    bindings = bindings_of(config_text())
    return {
        **settings_of(model),
        "float32_products": partitioner.float32_products,
        **{
            name: as_setting(resolved(text, bindings), shows_text=False)
            for name, text in bindings.items()
            if not _OUR_BINDING.fullmatch(name) and not _PLACE.fullmatch(text)
        },
    }


def task_settings(job: str, data: DataConfig, tasks: Iterable[str]) -> dict[str, Any]:
    by_file = settings_by_task(data)

    def of(task: DataConfig) -> dict[str, Any]:
        fields = vars(task) | {"chat": bool(task.chat)}
        return {name: as_setting(x) for name, x in fields.items() if name not in _OF_NO_TASK}

    return {f"{job}/{name}": of(by_file.get(name, data)) for name in tasks}


def subject_of(
    job: str,
    checkpoint: Checkpoint,
    weights: str,
    settings: Mapping[str, Any],
    data: DataConfig,
    digests: Mapping[str, str],
) -> Subject:
    """`weights` is a digest, and `digests` has one of each task's examples."""
    origin = checkpoint.origin
    if is_local(origin) and os.path.exists(origin):
        origin = os.path.realpath(origin)
    by_task = {f"{job}/{task}": digest for task, digest in digests.items()}
    tasks = task_settings(job, data, digests)
    return Subject(origin, settings, {str(checkpoint.step): weights}, by_task, tasks)


def read_unless_removed(checkpoint: Checkpoint, model: Model) -> dict[str, PyTree] | None:
    """A live run removes its old checkpoints, perhaps while they are read. All processes agree."""
    _logger.info("Loading %s.", checkpoint.name)
    try:
        weights = checkpoint.weights()
    except Exception:
        if not checkpoint.is_removed():
            raise
        weights = None
    if any(gather(weights is None)) or weights is None:
        return None
    weights.require_fit(abilities_of(model).lora)
    return weights.variables(on_all_processes=True)
