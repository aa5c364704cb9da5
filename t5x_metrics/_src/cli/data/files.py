"""TRAIN_FILE, EVAL_FILE and INFER_FILE, in NumPy."""

import dataclasses
import functools
from collections.abc import Iterable

import numpy as np
from etils import epath

from t5x_metrics._src.base.trees import Batch
from t5x_metrics._src.cli.data.config import DataConfig, cuts_start, scorer_for
from t5x_metrics._src.cli.data.file_task import FileTask
from t5x_metrics._src.cli.data.protocol import NO_INPUTS, NO_TRAINING_DATA, evaluation_settings
from t5x_metrics._src.cli.data.tasks import check_files, settings_by_task, tasks_with_own_settings
from t5x_metrics._src.cli.data.vocabulary import NO_VOCABULARY, choose_vocabulary, stored_form
from t5x_metrics._src.data import layouts, source
from t5x_metrics._src.data.batches import CountedBatches, TrainBatches, batches_in_order
from t5x_metrics._src.data.layouts import Layout
from t5x_metrics._src.data.vocabulary import agree, require_room
from t5x_metrics._src.evaluation.examples import TextExamples
from t5x_metrics._src.evaluation.limits import require_memory_to_train
from t5x_metrics._src.evaluation.model_pass import shared_passes
from t5x_metrics._src.evaluation.settings import Settings
from t5x_metrics._src.evaluation.texts import Predictor, TextEvaluator, TextTask, text_predictor
from t5x_metrics._src.loop.evaluations import EvalBatches
from t5x_metrics._src.models.checkpoints import open_vocabulary
from t5x_metrics._src.models.protocol import Model, abilities_of, fitted_to_data
from t5x_metrics._src.scoring.estimates import Coverage
from t5x_metrics._src.scoring.extraction import Extractor
from t5x_metrics._src.sharding.partitioner import Partitioner


class Files:
    """Checks all its settings before it reads a file."""

    def __init__(self, config: DataConfig, model: Model, checkpoint: str | None) -> None:
        vocabulary = choose_vocabulary(config, model, checkpoint, open_vocabulary)
        if vocabulary is None:
            raise ValueError(NO_VOCABULARY)
        by_task = settings_by_task(config) if config.eval_split else {}
        self._vocabulary = stored_form(vocabulary)
        self.model = fitted_to_data(model, vocabulary, vocabulary)
        self._config, self._abilities = config, abilities_of(self.model)
        require_room(vocabulary, self._abilities.vocab_size, of="The files")
        for own in (self._abilities.input_vocabulary, self._abilities.output_vocabulary):
            if own is not None and not agree(own, vocabulary):
                raise ValueError(
                    "The files would use another vocabulary than the model's. Unset VOCABULARY."
                )
        if config.task_feature_lengths is not None:
            source.check_lengths(config.task_feature_lengths, source.FEATURES, complete=False)
        open_file = functools.partial(FileTask, model=self._abilities, vocabulary=self._vocabulary)
        self._train = open_file(config.train_file, config) if config.train_file else None
        self._trains = False
        self._tasks: dict[str, FileTask] = {}
        for name, task_config in by_task.items():
            try:
                self._tasks[name] = open_file(task_config.eval_file, task_config)
            except ValueError as error:
                if name not in tasks_with_own_settings(config):
                    raise
                raise ValueError(
                    f"{error}\nThis is about {name!r} of EVAL_TASKS, which has the command's "
                    "macros unless it sets them. Unset one there with None, as in "
                    "'OBJECTIVE': None."
                ) from None
        self._scorers = {
            name: (scorer_for(task.config, task.reader), Extractor(task.config.extract))
            for name, task in self._tasks.items()
        }
        check_files(config, self._tasks, self._train)

    def train_batches(self, partitioner: Partitioner, num_microbatches: int) -> Iterable[Batch]:
        config = self._config
        if self._train is None:
            raise ValueError(NO_TRAINING_DATA)
        partitioner.placement.check_batch_size(config.batch_size, num_microbatches)
        examples, layout = self._laid_out(self._train, partitioner, num_microbatches)
        self._trains = True
        return TrainBatches(
            examples,
            layout,
            config.batch_size,
            shard=partitioner.data_shard,
            seed=config.random_seed,
        )

    def evaluation(
        self, partitioner: Partitioner, batch_size: int, output_dir: epath.Path
    ) -> tuple[EvalBatches, TextEvaluator | None]:
        batches, measured = {}, []
        for name, task in self._tasks.items():
            settings = evaluation_settings(task.config, partitioner, batch_size)
            if task.config.objective == "span_corruption":  # It has only a loss.
                examples, layout = self._corrupted(task)
                size = min(len(examples), settings.max_examples or len(examples))
                shard = partitioner.data_shard
                read = functools.partial(
                    batches_in_order, examples, size, layout, batch_size, shard=shard
                )
                batches[name] = CountedBatches(read, Coverage(size, len(examples)))
            else:
                measured.append(TextTask(self._examples(name, settings), *self._scorers[name]))
        if not measured:
            return batches, None
        passes = shared_passes(self._abilities, partitioner.placement)
        evaluator = TextEvaluator(measured, output_dir, passes)
        if self._trains:  # Only training evaluates the loss. What it refuses must show now.
            for read_loss_batches in evaluator.loss_batches.values():
                read_loss_batches()
        return batches | evaluator.loss_batches, evaluator

    def predictors(self, partitioner: Partitioner) -> list[Predictor]:
        if not self._tasks:
            raise ValueError(NO_INPUTS)
        predictors = []
        for name, task in self._tasks.items():
            if task.config.objective:
                raise ValueError("`infer` predicts from inputs. Unset OBJECTIVE.")
            settings = evaluation_settings(task.config, partitioner, self._config.batch_size)
            predictors.append(text_predictor(self._examples(name, settings)))
        return predictors

    def _examples(self, name: str, settings: Settings) -> TextExamples:
        task = self._tasks[name]
        settings = dataclasses.replace(settings, stop=task.default_stop())
        return TextExamples(
            name, task.for_evaluation(), task.encoder, self._abilities, settings, task.table.name_of
        )

    def _laid_out(
        self, task: FileTask, partitioner: Partitioner, num_microbatches: int
    ) -> tuple[source.Source, Layout]:
        config, model = task.config, self._abilities
        if config.objective == "span_corruption":
            return self._corrupted(task)
        tokenized, limits = task.for_training(), config.task_feature_lengths or {}
        fitting = layouts.Fitting(
            tokenized,
            layouts.lengths_of(tokenized),
            limits,
            cuts_start(config),
            lambda number: task.table.name_of(tokenized.place(number)),
        )
        sizes = dict(zip(source.FEATURES, fitting.limited.T, strict=True))
        examples: source.Source = tokenized
        layout: Layout
        if model.is_decoder_only:
            examples, joined = layouts.for_decoder(
                fitting, model.context, self._vocabulary, config.pack
            )
            layout, sizes = joined, {"inputs": np.minimum(sum(sizes.values()), joined.width)}
        else:
            layout = layouts.for_encoder_decoder(fitting, config.pack)
        if len(limits) < len(source.FEATURES):  # Then the longest example has set the width.
            rows = config.batch_size // num_microbatches
            require_memory_to_train(sizes, model, partitioner.placement, rows, fitting.name_of)
        return examples, layout

    def _corrupted(self, task: FileTask) -> tuple[source.Source, Layout]:
        return layouts.for_span_corruption(
            task.for_training(),
            task.config.task_feature_lengths or {},
            self._vocabulary,
            self._abilities.vocab_size,
            task.config.random_seed,
        )
