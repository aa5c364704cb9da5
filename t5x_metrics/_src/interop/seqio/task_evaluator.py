"""The public face of evaluation on seqio tasks."""

from collections.abc import Callable, Iterator, Mapping

from etils import epath

from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.base.trees import Batch
from t5x_metrics._src.evaluation.settings import Settings
from t5x_metrics._src.interop.seqio import registry
from t5x_metrics._src.interop.seqio.evaluator import SeqioEvaluator
from t5x_metrics._src.interop.seqio.splits import Split
from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.models.digest import as_setting, settings_of
from t5x_metrics._src.models.protocol import abilities_of
from t5x_metrics._src.runs.door import check_for_evaluator, on_all_processes, open_for_evaluator
from t5x_metrics._src.runs.results import Subject
from t5x_metrics._src.sharding.partitioner import Partitioner
from t5x_metrics._src.step.state import TrainState


class TaskEvaluator:
    """Measures predictions and scores through `seqio.Evaluator`, on the same examples each time.

    Give it to `train` as `inference_eval`, and its `loss_batches` as `eval_batches`.

    Args:
      task: a seqio task or mixture, or its registered name.
      model: has `predict_batch`, `predict_batch_with_aux` and `score_batch` as the metrics need.
      output_dir: seqio's files go to `inference_eval` in here. By default they go to the
        `model_dir` of the run that it evaluates for, if there is one. It is locked during a call,
        and results that a call replaces are kept in `aside/`.
      batch_size: examples in a global batch. Results do not depend on it.
      partitioner: the one that the parameters are laid out by.
      split: of the tasks; those without it are left out.
      lengths: limits by task feature; any that is missing is measured.
      max_examples: evaluate only the first so many of each task.
      max_decode_length: the most tokens of a prediction: by default the `targets` limit, or 512.
      use_cached: read seqio's offline cache.

    >>> from t5x_metrics import models
    >>> from t5x_metrics.tasks import demo
    >>> model = models.T5Model(models.T5Config())
    >>> TaskEvaluator(demo.MIXTURE, model, max_examples=4).task_names
    ['sound_to_spelling', 'spelling_to_sound']
    """

    def __init__(
        self,
        task: str | registry.TaskOrMixture,
        model: object,
        output_dir: epath.PathLike | None = None,
        *,
        batch_size: int = 32,
        partitioner: Partitioner | None = None,
        split: str = "validation",
        lengths: Mapping[str, int] | None = None,
        max_examples: int | None = None,
        max_decode_length: int | None = None,
        use_cached: bool = False,
    ) -> None:
        self._folder = None if output_dir is None else to_path(output_dir)
        if self._folder is not None:
            check_for_evaluator(self._folder)
        placement = (partitioner or Partitioner()).placement
        self._evaluator = SeqioEvaluator(
            registry.find(task),
            Split(split, use_cached),
            abilities_of(model),
            Settings(batch_size, placement, lengths or {}, max_examples, max_decode_length),
            self._folder,
        )
        self.task_names = self._evaluator.task_names
        self.digests = self._evaluator.digests  # By which a run notices other examples.
        self.directions = self._evaluator.directions
        self._own_folder = self._folder
        settings = {"split": split, "lengths": lengths, "max_examples": max_examples}
        settings["max_decode_length"] = max_decode_length
        digests = {f"eval/{name}": digest for name, digest in self.digests.items()}
        by_task = dict.fromkeys(digests, as_setting(settings))
        self._subject = Subject(
            "states given to a TaskEvaluator", settings_of(model), {}, digests, by_task
        )

    def write_by_default_to(self, output_dir: epath.Path) -> None:
        """`train` calls this with its folder."""
        self._folder = self._own_folder or output_dir
        self._evaluator.write_by_default_to(output_dir)

    @property
    def loss_batches(self) -> dict[str, Callable[[], Iterator[Batch]]]:
        """By task, a function that yields this process's shard of batches."""
        return dict(self._evaluator.loss_batches)

    def __call__(
        self, train_state: TrainState, step: int, on_batch: Callable[[], None] = lambda: None
    ) -> dict[str, Summary]:
        """Evaluates, and on process 0 writes seqio's files and returns the values by task."""
        if self._folder is None or not self.task_names:
            return self._evaluator(train_state, step, on_batch)
        with on_all_processes(open_for_evaluator(self._folder, self._subject, int(step))):
            return self._evaluator(train_state, step, on_batch)
