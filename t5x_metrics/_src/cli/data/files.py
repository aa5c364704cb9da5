"""TRAIN_FILE, EVAL_FILE and INFER_FILE, in NumPy."""

from collections.abc import Iterable

from etils import epath

from t5x_metrics._src.base.trees import Batch
from t5x_metrics._src.cli.data.config import DataConfig
from t5x_metrics._src.cli.data.protocol import NO_INPUTS, NO_TRAINING_DATA, evaluation_settings
from t5x_metrics._src.cli.data.vocabulary import NO_VOCABULARY, choose_vocabulary, stored_form
from t5x_metrics._src.data import source
from t5x_metrics._src.data.batches import TrainBatches
from t5x_metrics._src.data.files.splits import TRAIN, VALIDATION, FileSplits
from t5x_metrics._src.data.packing import EncoderDecoder
from t5x_metrics._src.data.token_cache import tokenize
from t5x_metrics._src.data.tokenized import Tokenized
from t5x_metrics._src.data.vocabulary import agree, require_room
from t5x_metrics._src.evaluation.predictor import Predictor
from t5x_metrics._src.evaluation.settings import Settings
from t5x_metrics._src.evaluation.texts import TextEvaluator, TextExamples, text_predictor
from t5x_metrics._src.loop.evaluations import EvalBatches
from t5x_metrics._src.models.abilities import abilities_of, fitted_to_data
from t5x_metrics._src.models.checkpoints import open_vocabulary
from t5x_metrics._src.models.protocol import Model
from t5x_metrics._src.scoring.scorer import Scorer
from t5x_metrics._src.sharding.partitioner import Partitioner


class Files:
    """Checks all its settings before it reads a file."""

    def __init__(self, config: DataConfig, model: Model, checkpoint: str | None) -> None:
        vocabulary = choose_vocabulary(config, model, checkpoint, open_vocabulary)
        if vocabulary is None:
            raise ValueError(NO_VOCABULARY)
        self.model = fitted_to_data(model, vocabulary, vocabulary)
        self._config, self._abilities = config, abilities_of(self.model)
        self._vocabulary = stored_form(vocabulary)
        require_room(vocabulary, self._abilities.vocab_size, of="The files")
        for own in (self._abilities.input_vocabulary, self._abilities.output_vocabulary):
            if own is not None and not agree(own, vocabulary):
                raise ValueError(
                    "The files would use another vocabulary than the model's. Unset VOCABULARY."
                )
        if config.task_feature_lengths is not None:
            source.check_lengths(config.task_feature_lengths, source.FEATURES, complete=False)
        reader = config.pair_reader()
        self._scorer = Scorer(config.metrics or (), reader.label_words)
        self._files = FileSplits(config.train_file, config.eval_file, reader)
        self._evaluates = bool(config.eval_file and config.eval_split)

    def train_batches(self, partitioner: Partitioner, num_microbatches: int) -> Iterable[Batch]:
        config = self._config
        if not config.train_file:
            raise ValueError(NO_TRAINING_DATA)
        partitioner.placement.check_batch_size(config.batch_size, num_microbatches)
        if config.task_feature_lengths is not None:
            source.check_lengths(config.task_feature_lengths, source.FEATURES, complete=True)
        examples = self._read(TRAIN)
        counts = source.count_lengths(examples.lengths())
        lengths = config.task_feature_lengths or source.training_lengths(counts)
        source.report_truncation(counts, lengths, TRAIN, self._files.name)
        return TrainBatches(
            examples,
            EncoderDecoder(lengths, config.pack, examples.uses_id_0),
            config.batch_size,
            shard=partitioner.data_shard,
            seed=config.random_seed,
        )

    def evaluation(
        self, partitioner: Partitioner, batch_size: int, output_dir: epath.Path
    ) -> tuple[EvalBatches, TextEvaluator | None]:
        if not self._evaluates:
            return {}, None
        settings = evaluation_settings(self._config, partitioner, batch_size)
        task = self._task(settings)
        evaluator = TextEvaluator(task, self._scorer, self._abilities, settings, output_dir)
        return evaluator.loss_batches, evaluator

    def predictors(self, partitioner: Partitioner) -> list[Predictor]:
        if not self._evaluates:
            raise ValueError(NO_INPUTS)
        settings = evaluation_settings(self._config, partitioner, self._config.batch_size)
        return [text_predictor(self._task(settings), self._abilities, settings)]

    def _task(self, settings: Settings) -> TextExamples:
        name_of = self._files.tables[VALIDATION].name_of
        return TextExamples(
            self._files.name, self._read(VALIDATION), self._vocabulary, settings, name_of
        )

    def _read(self, split: str) -> Tokenized:
        return tokenize(self._files.tables[split], self._files.reader, self._vocabulary)
