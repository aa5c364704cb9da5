"""What the commands need of their data, wherever it comes from."""

from collections.abc import Iterable
from typing import Protocol

from etils import epath

from t5x_metrics._src.base.trees import Batch
from t5x_metrics._src.cli.data.config import DataConfig, cuts_start, max_examples
from t5x_metrics._src.evaluation.settings import Settings
from t5x_metrics._src.evaluation.texts import Evaluator, Predictor
from t5x_metrics._src.loop.evaluations import EvalBatches
from t5x_metrics._src.models.protocol import Model
from t5x_metrics._src.sharding.partitioner import Partitioner

NO_TRAINING_DATA = "No training data is set. Set TRAIN_FILE or TRAIN_BATCHES."
NO_INPUTS = "There are no inputs. Set INFER_FILE, or a seqio task's EVAL_SPLIT."


class Data(Protocol):
    @property
    def model(self) -> Model:
        """With the data's vocabulary and task names, if it asks for them."""

    def train_batches(self, partitioner: Partitioner, num_microbatches: int) -> Iterable[Batch]: ...

    def evaluation(
        self, partitioner: Partitioner, batch_size: int, output_dir: epath.Path
    ) -> tuple[EvalBatches, Evaluator | None]:
        """Returns the batches for evaluation by loss, and what measures examples, if anything."""

    def predictors(self, partitioner: Partitioner) -> list[Predictor]: ...


def evaluation_settings(config: DataConfig, partitioner: Partitioner, batch_size: int) -> Settings:
    return Settings(
        batch_size=batch_size,
        placement=partitioner.placement,
        lengths=config.task_feature_lengths or {},
        max_examples=max_examples(config),
        max_decode_length=config.max_decode_length,
        cut_start=cuts_start(config),
    )
