"""What `train` does once gin has bound its arguments."""

import dataclasses
import os
from collections.abc import Callable
from typing import Any

from t5x_metrics._src.base.arguments import require_instance
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.base.processes import on_first_process
from t5x_metrics._src.cli.arguments import open_model, require_path
from t5x_metrics._src.cli.data.config import DataConfig, is_chat
from t5x_metrics._src.cli.data.opening import open_data
from t5x_metrics._src.interop.gin.files import config_text
from t5x_metrics._src.loop.origin import NamedCheckpoint, require_same_start, stored_start
from t5x_metrics._src.loop.record import as_text, hyperparameters_of
from t5x_metrics._src.loop.run import TrainResult
from t5x_metrics._src.loop.trainer import Trainer
from t5x_metrics._src.models.checkpoints import resuming
from t5x_metrics._src.models.end_token import require_learnable_end
from t5x_metrics._src.models.protocol import Model
from t5x_metrics._src.runs import folder as run_folder
from t5x_metrics._src.runs.checkpoints import saved_steps
from t5x_metrics._src.runs.config import CONFIG, DATA_SETTINGS, encode_data_settings
from t5x_metrics._src.runs.door import on_all_processes, reserve_run
from t5x_metrics._src.runs.layout import CHECKPOINTS


def run_training(
    model: Model,
    model_dir: str,
    data: DataConfig,
    *,
    train_fn: Callable[..., TrainResult],
    trainer_cls: Callable[..., Trainer] = Trainer,
    initial_checkpoint: str | None = None,
) -> TrainResult:
    """The `train` command: builds the trainer and the data, and passes them to `train_fn`.

    `train.gin` binds `train_fn` to `training.train`, and `trainer_cls` to `training.Trainer`.

    >>> import functools, tempfile, numpy as np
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
    data = dataclasses.replace(data, chat=bool(data.chat))  # Training takes no run's format.
    folder = to_path(model_dir)
    with on_all_processes(reserve_run(folder)):
        # Before the data is read, unless a `train_fn` has passed on something but the name.
        if (start := stored_start(folder)) and start.name:
            require_same_start(folder, initial_checkpoint or None)
        # Release 0.1 shuffled files with tf.data, and its runs go on in that order.
        is_from_0_1 = on_first_process(lambda: run_folder.first_format_version(model_dir)) == 1
        with resuming(model_dir):
            opened = open_data(
                data, open_model(model), initial_checkpoint, through_seqio=is_from_0_1
            )
        trainer = trainer_cls(opened.model)
        is_new = not on_first_process(lambda: saved_steps(folder / CHECKPOINTS))
        tunes_on_texts = data.train_file and not data.objective and isinstance(trainer, Trainer)
        if is_new and initial_checkpoint and tunes_on_texts:
            name = os.fspath(initial_checkpoint)
            require_learnable_end(trainer.learner.model, name, chat=is_chat(data))
        batches = opened.train_batches(trainer.partitioner, trainer.num_microbatches)
        # A microbatch is what is known to fit in memory.
        eval_batch_size = max(1, data.batch_size // trainer.num_microbatches)
        eval_batches, evaluator = opened.evaluation(trainer.partitioner, eval_batch_size, folder)
        initial_variables = (
            NamedCheckpoint(os.fspath(initial_checkpoint)) if initial_checkpoint else None
        )

        config = config_text()
        settings = {name: x for name, x in vars(data).items() if not name.endswith("_batches")}
        files = {CONFIG: config.encode(), DATA_SETTINGS: encode_data_settings(settings)}
        with run_folder.including(files):
            return train_fn(
                trainer,
                batches,
                model_dir=model_dir,
                initial_variables=initial_variables,
                eval_batches=eval_batches,
                inference_eval=evaluator,
                hparams=hyperparameters_of(config) or _macros_of(data, initial_checkpoint),
            )


def _macros_of(data: DataConfig, initial_checkpoint: str | None) -> dict[str, Any]:
    """For a caller that uses no gin."""
    macros = {name.upper(): x for name, x in vars(data).items() if not name.endswith("_batches")}
    return hyperparameters_of(as_text(macros | {"INITIAL_CHECKPOINT_PATH": initial_checkpoint}))
