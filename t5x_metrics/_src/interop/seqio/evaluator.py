"""Evaluates a model on seqio tasks: by their metric functions, and by the model's loss."""

import functools
import uuid
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import clu.values
import jax
import numpy as np
import seqio
from etils import epath

from t5x_metrics._src.base.arguments import require_count
from t5x_metrics._src.base.batches import batch_size as size_of
from t5x_metrics._src.base.batches import take_rows
from t5x_metrics._src.base.json_lines import keep_rows
from t5x_metrics._src.evaluation.shapes import rows_that_fit
from t5x_metrics._src.interop.seqio import registry
from t5x_metrics._src.interop.seqio.inference import Inference
from t5x_metrics._src.interop.seqio.json_encoder import StrictEncoder
from t5x_metrics._src.interop.seqio.splits import longest, measure, read_examples, room_for
from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.runs.layout import INFERENCE_EVAL, SEQIO_METRICS
from t5x_metrics._src.sharding.partitioner import Partitioner
from t5x_metrics._src.step.state import TrainState


class TaskEvaluator:
    """Measures predictions and scores through `seqio.Evaluator`, on the same examples each time.

    Give it to `train` as `inference_eval`, and its `loss_batches` as `eval_batches`.

    Args:
      task: a seqio task or mixture, or its registered name.
      model: has `predict_batch`, `predict_batch_with_aux` and `score_batch` as the metrics need.
      output_dir: seqio's files go to `inference_eval` in here; `None` writes none.
      batch_size: examples in a global batch. Results do not depend on it.
      partitioner: the one that the parameters are laid out by.
      split: of the tasks; those without it are left out.
      lengths: limits by task feature; any that is missing is measured.
      max_examples: evaluate only the first so many of each task.
      max_decode_length: by default the `targets` limit, or twice the longest target plus 8.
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
        model: Any,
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
        require_count("batch_size", batch_size)
        for name, cap in {
            "max_examples": max_examples,
            "max_decode_length": max_decode_length,
        }.items():
            require_count(name, 1 if cap is None else cap)
        self._partitioner = partitioner or Partitioner()
        self._folder = None if output_dir is None else epath.Path(output_dir) / INFERENCE_EVAL
        tasks = registry.subtasks(registry.find(task), split, model)
        registry.check_lengths(lengths or {}, tasks[0], model, complete=False)
        converter = registry.converter_class(model)(pack=False)
        features = registry.length_features(tasks[0], model)

        examples = {
            t.name: read_examples(t, split, lengths, max_examples, use_cached).cache()
            for t in tasks
        }
        sizes = {name: measure(ds, features, name, split) for name, ds in examples.items()}
        limits = {**longest(sizes.values()), **(lengths or {})}
        unlimited = [n for feature, n in limits.items() if feature not in (lengths or {})]
        self._batch_size = rows_that_fit(batch_size, unlimited)
        packs = registry.takes_any_layout(model)
        self._features = {
            name: type(converter)(pack=True)(dataset, _packed_lengths(sizes[name], limits))
            if packs
            else converter(dataset, limits)
            for name, dataset in examples.items()
        }
        if max_decode_length is None and "targets" not in (lengths or {}):
            max_decode_length = room_for(limits["targets"])
        if "encoder_input_tokens" not in converter.MODEL_FEATURES:  # It decodes into its row.
            limits["targets"] = max(limits["targets"], max_decode_length or 0)

        measured = [t for t in tasks if t.metric_objs]
        self.task_names = [t.name for t in measured]
        self._inference = {
            kind: Inference(model, kind, self._partitioner, batch_size, max_decode_length)
            for kind in {metric.model_output_type for t in measured for metric in t.metric_objs}
        }
        writes = self._folder is not None and jax.process_index() == 0
        logger = functools.partial(seqio.JSONLogger, json_encoder_cls=StrictEncoder)
        self._evaluator = measured and _seqio_evaluator(
            measured,
            feature_converter=converter,
            eval_split=split,
            use_cached=use_cached,
            sequence_length=limits,
            num_examples=max_examples,
            logger_cls=[logger] if writes else [],
            log_dir=str(self._folder),
            async_compute_metrics=False,
        )

    @property
    def loss_batches(self) -> dict[str, Callable[[], Iterator[Any]]]:
        """By task, a function that yields this process's shard of batches."""
        return {name: functools.partial(self._shard, name) for name in self._features}

    def __call__(
        self, train_state: TrainState, step: int, on_batch: Callable[[], None] = lambda: None
    ) -> dict[str, Summary]:
        """Evaluates, and on process 0 writes seqio's files and returns the values by task."""
        if not self._evaluator:
            return {}
        is_first = jax.process_index() == 0
        if is_first and self._folder is not None:
            self._folder.mkdir(parents=True, exist_ok=True)
            for name in self.task_names:  # A step that is evaluated again keeps one row.
                keep_rows(self._folder / f"{name}{SEQIO_METRICS}", lambda logged: logged != step)
        functions = {
            kind: functools.partial(inference, state=train_state, on_batch=on_batch)
            for kind, inference in self._inference.items()
        }
        metrics, _ = self._evaluator.evaluate(
            compute_metrics=is_first, step=step, model_fns=functions
        )
        return {
            task: {name: _to_clu(value) for name, value in values.items()}
            for task, values in (metrics.result() or {}).items()
        }

    def _shard(self, task: str) -> Iterator[Any]:
        index, count = self._partitioner.data_shard
        for batch in self._features[task].batch(self._batch_size).as_numpy_iterator():
            rows = size_of(batch)
            yield take_rows(batch, rows * index // count, rows * (index + 1) // count)


def _packed_lengths(sizes: Mapping[str, np.ndarray], limits: Mapping[str, int]) -> dict[str, int]:
    """Lengths at which packing fills inputs and targets alike, unless attention would grow dear."""
    means = {k: max(1, n.mean()) for k, n in sizes.items()}
    per_row = max(limits[k] / mean for k, mean in means.items())
    return {k: max(limits[k], min(round(per_row * mean), 128)) for k, mean in means.items()}


def _seqio_evaluator(tasks: list[seqio.Task], **options: Any) -> seqio.Evaluator:
    # It takes only a registered name, and a file's task should not stay in the registry.
    name = f"evaluation_{uuid.uuid4().hex}"
    seqio.MixtureRegistry.add(name, tasks, default_rate=1.0)
    try:
        return seqio.Evaluator(name, **options)
    finally:
        seqio.MixtureRegistry.remove(name)


def _to_clu(value: Any) -> clu.values.Value:
    match value:
        case seqio.metrics.Text(textdata=text):
            return clu.values.Text(text.decode() if isinstance(text, bytes) else text)
        case seqio.metrics.Image(image=image):
            return clu.values.Image(image)
        case seqio.metrics.Histogram(values=values, bins=bins):
            return clu.values.Histogram(np.asarray(values), bins or 30)
        case seqio.metrics.Audio(audiodata=audio, sample_rate=rate):
            return clu.values.Audio(audio, rate)
        case seqio.metrics.Generic(tensor=tensor, metadata=metadata):
            return clu.values.Summary(tensor, metadata)
    return clu.values.Scalar(np.asarray(getattr(value, "value", value)).item())
