"""How many examples and epochs a run has trained on."""

import logging
from collections.abc import Callable

import jax
import numpy as np

from t5x_metrics._src.loop.feed import Feed
from t5x_metrics._src.sharding.placement import Placement

_logger = logging.getLogger(__name__)
EXAMPLES, EPOCHS = "total/examples", "total/epochs"


class Seen:
    """Each process counts its own examples on the host. All must call, in one order."""

    def __init__(self, feed: Feed, placement: Placement, examples_per_epoch: int | None) -> None:
        self._feed, self._placement = feed, placement
        self._examples_per_epoch = examples_per_epoch
        self._before_launch: int | None = 0
        self._to_every_device = jax.jit(lambda x: x, out_shardings=placement.replicated)

    def start_reading(self) -> Callable[[], dict[str, float]]:
        """Waits for no device. The result gives the tags that are known, on any thread."""
        count, epochs_read = self._start_counting(), self._feed.epochs_read()

        def read() -> dict[str, float]:
            examples, epochs = count(), epochs_read
            if self._examples_per_epoch:
                epochs = None if examples is None else examples / self._examples_per_epoch
            values = {EXAMPLES: examples, EPOCHS: epochs}
            return {tag: value for tag, value in values.items() if value is not None}

        return read

    def get_state(self) -> int | None:
        return self._start_counting()()

    def set_state(self, examples: int | None) -> None:
        self._before_launch = examples
        if examples is None:
            _logger.info("Release 0.1 counted no examples, so this run logs no %s.", EXAMPLES)

    def _start_counting(self) -> Callable[[], int | None]:
        before, own = self._before_launch, self._feed.own_examples
        _, num_shards = self._placement.data_shard
        if before is None:
            return lambda: None
        if num_shards == 1:
            return lambda: before + own
        # A row for each device along `data`, as two words, since devices have no int64.
        copies = self._placement.mesh.shape["data"] // num_shards
        words = np.full((copies, 1), own, np.int64).view(np.int32)
        counts = self._to_every_device(self._placement.shard_batch(words))
        return lambda: before + int(np.asarray(counts).view(np.int64).sum()) // copies
