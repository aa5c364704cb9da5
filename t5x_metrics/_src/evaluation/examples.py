"""The examples of one task that are evaluated."""

import functools
from collections.abc import Callable, Iterator

from t5x_metrics._src.base.trees import Batch
from t5x_metrics._src.data.batches import CountedBatches, batches_in_order
from t5x_metrics._src.data.encoders import Encoder
from t5x_metrics._src.data.files.tables import Place
from t5x_metrics._src.data.source import FEATURES, check_lengths
from t5x_metrics._src.data.tokenized import Tokenized
from t5x_metrics._src.evaluation.limits import require_memory
from t5x_metrics._src.evaluation.settings import Settings
from t5x_metrics._src.models.protocol import Abilities
from t5x_metrics._src.scoring.estimates import Coverage


class TextExamples:
    """A task's examples, with the model and the settings that they are evaluated by.

    Attributes:
      fitted: those that count, as the model reads them.
      available: how many the task has, of which `max_examples` may leave fewer.
    """

    def __init__(
        self,
        name: str,
        tokenized: Tokenized,
        encoder: Encoder,
        model: Abilities,
        settings: Settings,
        name_of: Callable[[Place], str] = str,
    ) -> None:
        check_lengths(settings.lengths, FEATURES, complete=False)
        self.name, self.model, self.settings = name, model, settings
        self.available = len(tokenized)
        self.fitted = model.kind.fit(
            tokenized, encoder, settings.lengths, settings.cut_start, name_of, settings.max_examples
        )
        self.fitted.check_for_evaluation(name)

    def loss_batches(self) -> CountedBatches:
        """Examples are packed, and weighed as in training. The first call checks that they fit."""
        coverage = Coverage(len(self.fitted), self.available)
        return CountedBatches(lambda: self._read_for_loss(), coverage)

    @functools.cached_property
    def _read_for_loss(self) -> Callable[[], Iterator[Batch]]:
        model, settings = self.model, self.settings
        rows = self.fitted.for_loss(self.name, any_layout=model.takes_any_layout)
        require_memory(rows.sizes, model, settings, self.fitted.name_of)
        size, shard = settings.loss_batch_size(rows.widths), settings.placement.data_shard
        return functools.partial(
            batches_in_order, rows.examples, rows.size, rows.layout, size, shard=shard
        )
