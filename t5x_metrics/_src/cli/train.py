"""What `train` does once gin has bound its arguments."""

import functools
import json
import re
from collections.abc import Callable
from typing import Any

from etils import epath

from t5x_metrics._src.base.arguments import require_instance
from t5x_metrics._src.cli.arguments import open_model, require_path
from t5x_metrics._src.cli.data import Data, DataConfig
from t5x_metrics._src.cli.samples import print_samples
from t5x_metrics._src.interop.gin.files import config_text
from t5x_metrics._src.loop.run import TrainResult
from t5x_metrics._src.loop.trainer import Trainer
from t5x_metrics._src.models.pretrained import description_files, load_variables
from t5x_metrics._src.models.t5.model import T5Model
from t5x_metrics._src.runs import folder as run_folder


def run_training(
    model: Any,
    model_dir: str,
    data: DataConfig,
    *,
    train_fn: Callable[..., TrainResult],
    trainer_cls: Callable[..., Trainer] = Trainer,
    initial_checkpoint: str | None = None,
) -> TrainResult:
    """The `train` command: builds the trainer and the data, and passes them to `train_fn`.

    `train.gin` binds `train_fn` to `training.train`, and `trainer_cls` to `training.Trainer`.

    >>> import tempfile, numpy as np
    >>> from t5x_metrics import train
    >>> class Scale:
    ...     def get_initial_variables(self, rng, input_shapes, input_types):
    ...         return {"params": {"w": 1.0}}
    ...
    ...     def loss_fn(self, params, batch, dropout_rng):
    ...         return (params["w"] * batch["x"]).sum(), {}
    >>> data = DataConfig(train_batches=[{"x": np.ones(8)}])
    >>> train_fn = functools.partial(train, train_steps=1, writers=[])
    >>> trainer_cls = functools.partial(Trainer, learning_rate=0.1)
    >>> with tempfile.TemporaryDirectory() as model_dir:
    ...     parts = {"train_fn": train_fn, "trainer_cls": trainer_cls}
    ...     run_training(Scale(), model_dir, data, **parts).metrics["train"]["loss"]
    Scalar(value=8.0)
    """
    require_path("MODEL_DIR", model_dir)
    require_instance("data", data, DataConfig)
    model = open_model(model)
    trainer = trainer_cls(model)
    if data._uses_seqio:
        trainer.partitioner.placement.check_batch_size(data.batch_size, trainer.num_microbatches)
    opened = Data(data, model, trainer.partitioner, initial_checkpoint)
    batches = opened.train_batches()
    # A microbatch is what is known to fit in memory.
    eval_batch_size = max(1, data.batch_size // trainer.num_microbatches)
    eval_batches, evaluator = opened.evaluation(model_dir, eval_batch_size)

    config = config_text()
    files = {run_folder.CONFIG: config.encode()}
    if isinstance(model, T5Model):
        files |= description_files(model.config, model.output_vocabulary)
    with run_folder.including(files):
        result = train_fn(
            trainer,
            batches,
            model_dir=model_dir,
            initial_variables=initial_checkpoint
            and functools.partial(load_variables, initial_checkpoint),
            eval_batches=eval_batches,
            inference_eval=evaluator,
            hparams=_macros(config),
        )
    if evaluator and result.metrics:
        print_samples(epath.Path(model_dir), evaluator.task_names, int(result.train_state.step))
    return result


def _macros(config: str) -> dict[str, Any]:
    """The macros that are set, as hyperparameters."""
    texts = {k: text for k, text in run_folder.bindings_of(config).items() if "." not in k}
    numbers = {k: json.loads(t) for k, t in texts.items() if re.fullmatch(r"\d[\d.e+-]*", t)}
    return {k: text.strip("'") for k, text in texts.items() if text != "None"} | numbers
