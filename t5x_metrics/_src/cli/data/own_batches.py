"""TRAIN_BATCHES and EVAL_BATCHES."""

import dataclasses
from collections.abc import Iterable

from etils import epath

from t5x_metrics._src.base.trees import Batch
from t5x_metrics._src.cli.data.config import DataConfig
from t5x_metrics._src.cli.data.protocol import NO_INPUTS, NO_TRAINING_DATA
from t5x_metrics._src.evaluation.texts import Predictor
from t5x_metrics._src.loop.evaluations import EvalBatches
from t5x_metrics._src.models.protocol import Model
from t5x_metrics._src.sharding.partitioner import Partitioner


@dataclasses.dataclass(frozen=True)
class OwnBatches:
    config: DataConfig
    model: Model

    def train_batches(self, partitioner: Partitioner, num_microbatches: int) -> Iterable[Batch]:
        if self.config.train_batches is None:
            raise ValueError(NO_TRAINING_DATA)
        return self.config.train_batches

    def evaluation(
        self, partitioner: Partitioner, batch_size: int, output_dir: epath.Path
    ) -> tuple[EvalBatches, None]:
        if self.config.eval_steps is not None:
            raise ValueError("EVAL_STEPS caps seqio tasks and files. Shorten EVAL_BATCHES.")
        return self.config.eval_batches or {}, None

    def predictors(self, partitioner: Partitioner) -> list[Predictor]:
        raise ValueError(NO_INPUTS)
