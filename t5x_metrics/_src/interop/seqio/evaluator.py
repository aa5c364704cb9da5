"""Evaluates a model on seqio tasks: by their metrics, and by the model's loss.

The model's outputs come from our stream. `seqio.Evaluator` then computes the metrics and writes
its files, and since seqio's metrics take all examples at once, it holds them in memory.
"""

import contextlib
import functools
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import jax
import numpy as np
import seqio
import tensorflow as tf
from etils import epath

from t5x_metrics._src.base.batches import batch_size, take_rows
from t5x_metrics._src.base.json_lines import keep_rows
from t5x_metrics._src.base.trees import Batch
from t5x_metrics._src.evaluation.journal import Journal, Resume
from t5x_metrics._src.evaluation.limits import require_memory, warn_of_long_targets
from t5x_metrics._src.evaluation.model_pass import ModelPass, Outputs
from t5x_metrics._src.evaluation.rows import decode_prediction
from t5x_metrics._src.evaluation.settings import Settings, packed_lengths
from t5x_metrics._src.evaluation.shapes import Widths
from t5x_metrics._src.evaluation.stream import Stream
from t5x_metrics._src.interop.seqio import registry
from t5x_metrics._src.interop.seqio.features import ConvertedFeatures
from t5x_metrics._src.interop.seqio.json_encoder import StrictEncoder
from t5x_metrics._src.interop.seqio.splits import Split, digest_of, longest
from t5x_metrics._src.interop.seqio.text_tasks import TextTask
from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.models.abilities import Abilities
from t5x_metrics._src.runs.layout import INFERENCE_EVAL, SEQIO_METRICS
from t5x_metrics._src.scoring.values import to_summary
from t5x_metrics._src.step.state import TrainState

_OutputType: TypeAlias = seqio.metrics.ModelOutputType
_NEEDS = {
    _OutputType.PREDICTION: ("prediction",),
    _OutputType.PREDICTION_WITH_AUX: ("prediction", "aux"),
    _OutputType.SCORE: ("score",),
    _OutputType.SCORE_WITH_INTERMEDIATES: ("score", "intermediates"),
}


class SeqioEvaluator:
    """An `Evaluator` of the tasks that have `split`. With no `output_dir` it writes no files."""

    def __init__(
        self,
        provider: registry.TaskOrMixture,
        split: Split,
        model: Abilities,
        settings: Settings,
        output_dir: epath.Path | None,
    ) -> None:
        self._settings, self._model = settings, model
        self._own_folder = None if output_dir is None else output_dir / INFERENCE_EVAL
        self._folder = self._own_folder
        tasks = registry.subtasks(provider, split.name, model)
        registry.check_lengths(settings.lengths, tasks[0], model, complete=False)
        features = registry.length_features(tasks[0], model)
        examples = {t.name: split.read(t, settings).cache() for t in tasks}
        sizes = {name: split.measure(name, data, features) for name, data in examples.items()}
        limits = settings.limits(longest(sizes.values()))
        for task in tasks:
            require_memory(sizes[task.name], model, settings, split.namer(task.name))

        self.digests = {
            name: f"{digest_of(data, features)} {settings.max_decode_length}"
            for name, data in examples.items()
        }

        converter = functools.partial(registry.converter_for, provider, model)
        trim = registry.takes_any_layout(model)
        self._loss_batch_size = settings.loss_batch_size(limits)
        self._loss_rows = {
            name: converter(pack=trim)(
                data, packed_lengths(sizes[name], limits) if trim else limits
            )
            for name, data in examples.items()
        }
        self.loss_batches = {name: functools.partial(self._own_batches, name) for name in examples}

        measured = [_for_model(task, model) for task in tasks if task.metric_objs]
        self.task_names = [task.name for task in measured]
        if not measured:
            return
        decode_length = settings.decode_length(limits["targets"])
        has_encoder = "encoder_input_tokens" in converter(pack=False).MODEL_FEATURES
        if not has_encoder and not model.is_decoder_only:  # T5X's decodes into its row.
            limits = limits | {"targets": max(limits["targets"], decode_length)}
        needs = {task.name: _needs_of(task) for task in measured}
        for task in tasks:
            if "prediction" in needs.get(task.name, ()):
                warn_of_long_targets(sizes[task.name]["targets"], decode_length, task.name)
                split.warn_of_unwritable_targets(task, examples[task.name])
        passes = {
            wanted: ModelPass(model, wanted, settings.placement, decode_length)
            for wanted in needs.values()
        }
        self._evaluator = self._seqio_evaluator(measured, split, converter(pack=False), limits)
        shapes: dict[frozenset[str], set[Widths]] = {wanted: set() for wanted in passes}
        self._streams = {}
        for name, wanted in needs.items():
            rows = self._evaluator.cached_model_datasets[name].map(lambda _, row: row)
            self._streams[name] = Stream(
                passes[wanted],
                ConvertedFeatures(rows, limits),
                settings.batch_size,
                trim=trim,
                shapes=shapes[wanted],
            )

    def __call__(
        self,
        train_state: TrainState,
        step: int,
        on_batch: Callable[[], None],
        resume: Resume | None = None,
    ) -> dict[str, Summary]:
        if not self.task_names:
            return {}
        with contextlib.ExitStack() as stack:
            journals = {}
            for name, stream in self._streams.items():
                running = stream.run(train_state, on_batch, resume, f"{name}-{step:06}")
                if (journal := stack.enter_context(running)) is not None:
                    journals[name] = journal
            return self._measure(journals, step) if journals else {}

    def _measure(self, journals: Mapping[str, Journal], step: int) -> dict[str, Summary]:
        if self._folder is not None:
            self._folder.mkdir(parents=True, exist_ok=True)
            for name in self.task_names:  # A step that is evaluated again keeps one row.
                keep_rows(self._folder / f"{name}{SEQIO_METRICS}", lambda logged: logged != step)
        datasets = self._evaluator.cached_model_datasets

        def replay(kind: _OutputType, dataset: tf.data.Dataset) -> Any:
            (name,) = (name for name in journals if datasets[name] is dataset)
            return _as_model_fn_result(map(self._stopped, journals[name]), *_NEEDS[kind])

        model_fns = {kind: functools.partial(replay, kind) for kind in _NEEDS}
        metrics, _ = self._evaluator.evaluate(compute_metrics=True, step=step, model_fns=model_fns)
        return {task: to_summary(values) for task, values in metrics.result().items()}

    def write_by_default_to(self, output_dir: epath.Path) -> None:
        self._folder = self._own_folder or output_dir / INFERENCE_EVAL

    def _write_files(self, **results: Any) -> None:
        if self._folder is not None and jax.process_index() == 0:
            seqio.JSONLogger(str(self._folder), json_encoder_cls=StrictEncoder)(**results)

    def _stopped(self, outputs: Outputs) -> Outputs:
        """seqio decodes the tokens itself, so a text that STOP cuts is encoded again."""
        vocabulary, stop = self._model.output_vocabulary, self._model.stop
        if not stop or vocabulary is None or "prediction" not in outputs:
            return outputs
        tokens = outputs["prediction"]
        text = decode_prediction(vocabulary, tokens, stop)
        if text == vocabulary.decode(tokens.tolist()):
            return outputs
        ids = [*vocabulary.encode(text), *[vocabulary.eos_id] * len(tokens)]
        return outputs | {"prediction": np.array(ids[: len(tokens)], tokens.dtype)}

    def _own_batches(self, task: str) -> Iterator[Batch]:
        index, count = self._settings.placement.data_shard
        for batch in self._loss_rows[task].batch(self._loss_batch_size).as_numpy_iterator():
            rows = batch_size(batch)
            yield take_rows(batch, rows * index // count, rows * (index + 1) // count)

    def _seqio_evaluator(
        self,
        tasks: list[seqio.Task],
        split: Split,
        converter: seqio.FeatureConverter,
        limits: Mapping[str, int],
    ) -> seqio.Evaluator:
        # It takes only a registered name, and a file's task should not stay in the registry.
        name = f"evaluation_{uuid.uuid4().hex}"
        seqio.MixtureRegistry.add(name, tasks, default_rate=1.0)
        try:
            return seqio.Evaluator(
                name,
                feature_converter=converter,
                eval_split=split.name,
                use_cached=split.use_cached,
                sequence_length=limits,
                num_examples=self._settings.max_examples,
                logger_cls=[lambda output_dir: self._write_files],
                log_dir=str(self._folder),
                async_compute_metrics=False,
            )
        finally:
            seqio.MixtureRegistry.remove(name)


def _for_model(task: seqio.Task, model: Abilities) -> seqio.Task:
    """A task of texts asks for predictions and scores alike, whatever its metrics."""
    if isinstance(task, TextTask):
        return task.asking_for_less(can_score=model.score_batch is not None)
    return task


def _needs_of(task: seqio.Task) -> frozenset[str]:
    return frozenset(
        need for metric in task.metric_objs for need in _NEEDS[metric.model_output_type]
    )


def _as_model_fn_result(journal: Iterable[Outputs], main: str, extra: str | None = None) -> Any:
    """seqio takes numbered values, and any others as a pytree of lists."""
    outputs = list(journal)
    numbered = [(number, each[main]) for number, each in enumerate(outputs)]
    if extra is None:
        return numbered
    return numbered, jax.tree.map(lambda *values: list(values), *(each[extra] for each in outputs))
