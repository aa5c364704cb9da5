"""What `eval` and `infer` share: their output folder, and reading a checkpoint for it."""

import logging
import os
import re
from collections.abc import Mapping

from etils import epath

from t5x_metrics._src.base.files import is_local
from t5x_metrics._src.base.processes import gather, on_first_process
from t5x_metrics._src.base.trees import PyTree
from t5x_metrics._src.interop.gin.files import CONFIGS, config_text
from t5x_metrics._src.models.abilities import abilities_of
from t5x_metrics._src.models.checkpoints import Checkpoint, open_checkpoint
from t5x_metrics._src.models.protocol import Model
from t5x_metrics._src.runs.config import bindings_of
from t5x_metrics._src.runs.results import Subject, claim_for

_logger = logging.getLogger(__name__)
# These say where things are, how work is split or logged, or what the data's digest covers.
_NO_SETTING = re.compile(
    r"CHECKPOINT_\w+|\w+_DIR|INFER_FILE|NUM_PARTITIONS|[\w.]*\b(DataConfig|Partitioner|\w*Writer"
    r"|run_evaluation|run_inference)\.\w+|[\w.]+\.checkpoint"
)


def open_on_all_processes(path: str) -> Checkpoint:
    """A live run's latest step is process 0's. A hub model is in each host's own cache."""
    own = open_checkpoint(path)
    return on_first_process(lambda: own) if own.step else own


def claim_output(
    folder: epath.Path, command: str, checkpoint: Checkpoint, weights: str, data: Mapping[str, str]
) -> None:
    """`weights` and `data`, which is by task, are digests."""
    config = config_text()
    data_macros = re.findall(r"^([A-Z_]+) =", (CONFIGS / "data.gin").read_text(), re.MULTILINE)
    settings = {
        name: value
        for name, value in bindings_of(config).items()
        if name == "RANDOM_SEED" or not (name in data_macros or _NO_SETTING.fullmatch(name))
    }
    origin = checkpoint.origin
    if is_local(origin) and os.path.exists(origin):
        origin = os.path.realpath(origin)
    by_task = {f"{command}/{task}": digest for task, digest in data.items()}
    subject = Subject(origin, settings, {str(checkpoint.step): weights}, by_task)
    on_first_process(lambda: claim_for(folder, subject, command, config))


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
