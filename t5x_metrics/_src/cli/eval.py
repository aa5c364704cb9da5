"""What `eval` does once gin has bound its arguments."""

import contextlib
import functools
import itertools
import logging
from collections.abc import Callable, Collection, Iterable

import jax
import numpy as np
from etils import epath

from t5x_metrics._src.base.arguments import require_instance
from t5x_metrics._src.base.batches import batch_size, to_host
from t5x_metrics._src.base.interrupts import Interrupts
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.base.processes import gather, on_first_process
from t5x_metrics._src.base.trees import Batch
from t5x_metrics._src.cli.arguments import open_model, require_path
from t5x_metrics._src.cli.data.as_trained import as_trained
from t5x_metrics._src.cli.data.config import DataConfig
from t5x_metrics._src.cli.data.opening import open_data
from t5x_metrics._src.cli.results import (
    model_settings,
    open_on_all_processes,
    read_unless_removed,
    subject_of,
)
from t5x_metrics._src.evaluation.by_loss import LossEvaluator
from t5x_metrics._src.evaluation.journal import Resume, Unfinished
from t5x_metrics._src.evaluation.texts import Evaluator
from t5x_metrics._src.interop.gin.files import config_text
from t5x_metrics._src.loop.evaluations import COLLECTIONS, Evaluations, by_collection
from t5x_metrics._src.loop.progress import digests_of_lists
from t5x_metrics._src.loop.reporter import Reporter, print_samples
from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.models.checkpoints import Checkpoint, all_steps_of
from t5x_metrics._src.models.digest import weights_digest
from t5x_metrics._src.models.protocol import Model, abilities_of
from t5x_metrics._src.runs.door import on_all_processes, open_results
from t5x_metrics._src.runs.logs import RunLogs, Writers, drop_steps
from t5x_metrics._src.runs.results import files_at, writing
from t5x_metrics._src.sharding.partitioner import Partitioner
from t5x_metrics._src.sharding.placement import put
from t5x_metrics._src.step.state import TrainState
from t5x_metrics._src.step.state_factory import StateFactory

_logger = logging.getLogger(__name__)


def run_evaluation(
    model: Model,
    checkpoint: str,
    output_dir: str,
    data: DataConfig,
    *,
    partitioner: Partitioner | None = None,
    writers: Writers | None = None,
    checkpoint_mode: str = "latest",
) -> dict[str, Summary]:
    """The `eval` command: a task's metrics, or the model's loss where a task has none.

    With `checkpoint_mode="all"` it evaluates each checkpoint of a run, in order. Returns the last
    one's values by collection, such as `inference_eval/dev`.

    >>> import tempfile, numpy as np
    >>> from t5x_metrics import Trainer, train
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
    {'training_eval/dev': {'loss': Scalar(value=16.0)}}
    """
    require_path("CHECKPOINT_PATH", checkpoint)
    require_instance("data", data, DataConfig)
    require_path("EVAL_OUTPUT_DIR", output_dir)
    folder = to_path(output_dir)
    partitioner = partitioner or Partitioner()
    settings = model_settings(model, partitioner)
    with contextlib.ExitStack() as stack:
        door = open_results(folder, "`output_dir` (EVAL_OUTPUT_DIR)")
        check_lock = stack.enter_context(on_all_processes(door))
        checkpoints = _find_checkpoints(checkpoint, checkpoint_mode)
        data = as_trained(data, checkpoints[0])
        opened = open_data(data, open_model(model), checkpoint)
        batches, evaluator = opened.evaluation(partitioner, data.batch_size, folder)
        if not batches:
            raise ValueError(
                "No evaluation data is set. Set EVAL_FILE, EVAL_SPLIT or EVAL_BATCHES."
            )
        measured = evaluator.task_names if evaluator else []
        unmeasured = {task: source for task, source in batches.items() if task not in measured}
        by_loss = LossEvaluator(abilities_of(opened.model), partitioner, data.random_seed)
        Evaluations(by_loss, unmeasured, None)  # Checks the names and kinds before they are used.
        digests = dict.fromkeys(batches, "") | digests_of_lists(batches, partitioner.placement)
        digests.update(evaluator.digests if evaluator else {})
        states = StateFactory(opened.model, _first_batch(next(iter(batches.values()))), partitioner)

        unfinished = stack.enter_context(Unfinished(folder))
        interrupts = stack.enter_context(Interrupts())
        records = stack.enter_context(contextlib.ExitStack())  # They end after the logs are closed.
        logs = stack.enter_context(RunLogs(folder, writers))

        def check() -> None:
            check_lock()
            interrupts.check()

        reporter = Reporter(logs)
        steps = [each.step for each in checkpoints]
        last = None
        for saved in checkpoints:
            variables = read_unless_removed(saved, opened.model)
            if variables is None:
                _logger.warning("The run has removed %s, which is skipped.", saved.name)
                continue
            with contextlib.suppress(FileNotFoundError):  # Removed just now.
                by_loss.training_batch = saved.training_batch()
            weights = weights_digest(variables, on_all_processes=True)
            step = put(np.int32(saved.step), partitioner.placement.replicated)
            state = states.create(0, variables).replace(step=step)
            del variables
            subject = subject_of("eval", saved, weights, settings, data, digests)
            replaced = functools.partial(files_at, folder, batches, steps if last is None else [])
            records.enter_context(
                on_all_processes(writing(folder, subject, config_text(), replaced))
            )
            resume = Resume(unfinished, weights)
            inference = _Resuming(evaluator, resume) if evaluator else None
            evaluations = Evaluations(by_loss, unmeasured, inference)
            if last is None and jax.process_index() == 0:
                _drop_rows(folder, evaluations, steps)
            results = by_collection(evaluations.run(state, saved.step, logs, check))
            del state  # Before the next one takes its room on the devices.
            for collection, summary in results.items():
                reporter.remember(collection, saved.step, summary)
            last = saved
    if last is None:
        raise ValueError("The run has gone on, and none of those checkpoints is left. Start again.")
    if writers is None or writers:
        reporter.print_results()
        print_samples(folder, measured, last.step)
    return results


class _Resuming:
    """An evaluator that goes on from what an earlier start computed with the same weights."""

    def __init__(self, evaluator: Evaluator, resume: Resume) -> None:
        self._evaluator = evaluator
        self.task_names = evaluator.task_names
        self._resume = resume

    def __call__(
        self, train_state: TrainState, step: int, on_batch: Callable[[], None]
    ) -> dict[str, Summary]:
        return self._evaluator(train_state, step, on_batch, self._resume)


def _find_checkpoints(checkpoint: str, mode: str) -> list[Checkpoint]:
    if mode not in ("latest", "all"):
        raise ValueError(f"CHECKPOINT_MODE must be 'latest' or 'all', not {mode!r}.")
    opened = open_on_all_processes(checkpoint)
    if mode == "latest":
        return [opened]
    if not (steps := on_first_process(lambda: all_steps_of(opened))):
        raise ValueError(
            f"CHECKPOINT_MODE 'all' takes a run of t5x_metrics, and {checkpoint} is none. "
            "Evaluate its checkpoints one at a time, into the same EVAL_OUTPUT_DIR."
        )
    return steps


def _drop_rows(folder: epath.Path, evaluations: Evaluations, steps: Collection[int]) -> None:
    """Of the steps that are about to be evaluated again."""
    for mode, tasks in evaluations.tasks.items():
        for task in tasks:
            drop_steps(folder / COLLECTIONS[mode] / task, steps)


def _first_batch(source: Iterable[Batch] | Callable[[], Iterable[Batch]]) -> Batch:
    """The same on every process, though the shard of one may be empty."""
    batches = source() if callable(source) else source
    own = [to_host(batch) for batch in itertools.islice(batches, 1)]
    found = [batch for shard in gather(own) for batch in shard]
    if not found:
        raise ValueError("The evaluation data has no examples.")
    return max(found, key=batch_size)
