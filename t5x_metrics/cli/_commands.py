"""What `train` and `eval` do once gin has bound their arguments."""

import contextlib
import functools
import itertools
import json
import re
import textwrap
from collections.abc import Callable, Sequence
from typing import Any

import jax
from etils import epath

from t5x_metrics.cli._data import Data, DataConfig
from t5x_metrics.cli._gin_files import HEADER, config_text
from t5x_metrics.models import T5Model, load_variables
from t5x_metrics.models._pretrained import description_files, pin
from t5x_metrics.summaries._console import print_line, print_table
from t5x_metrics.summaries._files import write_atomically
from t5x_metrics.summaries._logs import INFERENCE_EVAL, RunLogs
from t5x_metrics.summaries._processes import gather
from t5x_metrics.training import Partitioner, Trainer, TrainResult, _run_folder
from t5x_metrics.training._arguments import require_instance
from t5x_metrics.training._batches import to_host
from t5x_metrics.training._evaluations import Evaluations, by_collection
from t5x_metrics.training._interrupts import Interrupted, Interrupts
from t5x_metrics.training._loss_evaluation import LossEvaluator
from t5x_metrics.training._model import check_model
from t5x_metrics.training._reporter import Reporter
from t5x_metrics.training._state import StateFactory
from t5x_metrics.training._t5x_models import is_t5x_model


def run_training(
    model: Any,
    model_dir: str,
    data: DataConfig,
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
    ...     run_training(Scale(), model_dir, data, train_fn, trainer_cls).metrics["train"]["loss"]
    Scalar(value=8.0)
    """
    _require_path("MODEL_DIR", model_dir)
    require_instance("data", data, DataConfig)
    model = _adapted(model)
    trainer = trainer_cls(model)
    if data._uses_seqio:
        trainer.partitioner.check_batch_size(data.batch_size, trainer.num_microbatches)
    opened = Data(data, model, trainer.partitioner, initial_checkpoint)
    batches = opened.train_batches()
    # A microbatch is what is known to fit in memory.
    eval_batch_size = max(1, data.batch_size // trainer.num_microbatches)
    eval_batches, evaluator = opened.evaluation(model_dir, eval_batch_size)

    config = config_text()
    files = {_run_folder.CONFIG: config.encode()}
    if isinstance(model, T5Model):
        files |= description_files(model.config, model.output_vocabulary)
    result = train_fn(
        trainer,
        batches,
        model_dir=model_dir,
        initial_variables=initial_checkpoint
        and functools.partial(load_variables, initial_checkpoint),
        eval_batches=eval_batches,
        inference_eval=evaluator,
        hparams=_macros(config),
        files=files,
    )
    if evaluator and result.metrics:
        _print_predictions(
            epath.Path(model_dir), evaluator.task_names, int(result.train_state.step)
        )
    return result


def run_evaluation(
    model: Any,
    checkpoint: str,
    output_dir: str,
    data: DataConfig,
    partitioner: Partitioner | None = None,
    writers: Sequence[Any] | None = None,
) -> dict[str, Any]:
    """The `eval` command: a task's metrics, or the model's loss where a task has none.

    Returns the values by collection, such as `inference_eval/dev`.

    >>> import tempfile, numpy as np
    >>> from t5x_metrics import train
    >>> class Scale:
    ...     def get_initial_variables(self, rng, input_shapes, input_types):
    ...         return {"params": {"w": 2.0}}
    ...
    ...     def loss_fn(self, params, batch, dropout_rng):
    ...         return (params["w"] * batch["x"]).sum(), {}
    >>> batches = [{"x": np.ones(8)}]
    >>> with tempfile.TemporaryDirectory() as run, tempfile.TemporaryDirectory() as out:
    ...     _ = train(Trainer(Scale(), learning_rate=0.0), batches, 1, model_dir=run, writers=[])
    ...     run_evaluation(Scale(), run, out, DataConfig(eval_batches={"dev": batches}), writers=[])
    {'training_eval/dev': {'loss': Scalar(value=2.0)}}
    """
    check_model(model)
    model = _adapted(model)
    _require_path("CHECKPOINT_PATH", checkpoint)
    _require_path("EVAL_OUTPUT_DIR", output_dir)
    require_instance("data", data, DataConfig)
    folder, partitioner = epath.Path(output_dir), partitioner or Partitioner()
    config = folder / _run_folder.CONFIG
    is_run = _run_folder.is_training_run(folder)
    if is_run or (config.exists() and not config.read_text().startswith(HEADER)):
        problem = "is a training run" if is_run else f"has a {config.name} of its own"
        raise ValueError(
            f"{folder} {problem}, which evaluation would overwrite. "
            f"Set EVAL_OUTPUT_DIR to another folder, such as {folder / 'eval'}."
        )
    saved, step = pin(checkpoint)
    opened = Data(data, model, partitioner, checkpoint)
    batches, evaluator = opened.evaluation(output_dir, data.batch_size)
    if not batches:
        raise ValueError("No evaluation data is set. Set EVAL_FILE, EVAL_SPLIT or EVAL_BATCHES.")
    measured = evaluator.task_names if evaluator else []
    unmeasured = {task: source for task, source in batches.items() if task not in measured}
    evaluations = Evaluations(LossEvaluator(model, partitioner), unmeasured, evaluator)

    states = StateFactory(model, _first_batch(next(iter(batches.values()))), partitioner)
    state = states.create(0, load_variables(saved))
    if jax.process_index() == 0:
        write_atomically(config, config_text().encode())
    with Interrupts() as interrupts, contextlib.closing(RunLogs(folder, writers)) as logs:
        try:
            results = by_collection(evaluations.run(state, step, logs, interrupts.check))
        except Interrupted:
            raise interrupts.as_exit() from None
    if writers is None or writers:
        reporter = Reporter(logs)
        for collection, summary in results.items():
            reporter.remember(collection, step, summary)
        reporter.print_results()
        _print_predictions(folder, measured, step)
    return results


def _adapted(model: Any) -> Any:
    if not is_t5x_model(model):
        return model
    from t5x_metrics import t5x_plugin

    return t5x_plugin.adapt_model(model)


def _require_path(name: str, value: Any) -> None:
    if not value or (not isinstance(value, str | epath.Path) and not hasattr(value, "__fspath__")):
        raise ValueError(f"{name} must be a path, not {value!r}.")


def _first_batch(source: Any) -> Any:
    own = [to_host(b) for b in itertools.islice(source() if callable(source) else source, 1)]
    found = [batch for shard in gather(own) for batch in shard]
    if not found:
        raise ValueError("The evaluation data has no examples.")
    return max(found, key=lambda batch: len(jax.tree.leaves(batch)[0]))


def _macros(config: str) -> dict[str, Any]:
    """The macros that are set, as hyperparameters."""
    texts = {k: text for k, text in _run_folder.bindings_of(config).items() if "." not in k}
    numbers = {k: json.loads(t) for k, t in texts.items() if re.fullmatch(r"\d[\d.e+-]*", t)}
    return {k: text.strip("'") for k, text in texts.items() if text != "None"} | numbers


def _print_predictions(folder: epath.Path, tasks: Sequence[str], step: int) -> None:
    rows = []
    for task in tasks[:4] if jax.process_index() == 0 else []:
        path = folder / INFERENCE_EVAL / f"{task}-{step:06}.jsonl"
        with path.open() if path.exists() else contextlib.nullcontext([]) as lines:
            for row in map(json.loads, itertools.islice(lines, 4)):
                if "prediction" in row:
                    cells = (
                        row["input"].get("inputs_pretokenized", ""),
                        row["target"],
                        row["prediction"],
                    )
                    rows.append([textwrap.shorten(str(c), 60, placeholder="...") for c in cells])
    if rows:
        print_table(["input", "target", "prediction"], rows)
    print_line(f"Results are in {folder}.")
