"""Batches for training and for the loss of a whole set.

Every process lays out the whole batch, which takes only lengths, and reads the tokens of its own
rows. So the batches do not depend on the number of processes.
"""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np

from t5x_metrics._src.data.packing import Layout, Row
from t5x_metrics._src.data.plain_text import SpanCorruption
from t5x_metrics._src.data.source import Source

Shard = tuple[int, int]  # This process's index, and the count.


class TrainBatches:
    """Endless batches, in a new order each epoch. The position is a count of examples."""

    state_is_small = state_is_global = True  # `Feed` says what these mean.

    def __init__(
        self,
        source: Source,
        layout: Layout,
        batch_size: int,
        *,
        shard: Shard = (0, 1),
        seed: int = 0,
    ) -> None:
        import grain  # Only training pays for its import.

        self._shuffled = grain.MapDataset.source(source).shuffle(seed % 2**32).repeat()
        if isinstance(source, SpanCorruption):
            order = grain.MapDataset.range(len(source)).shuffle(seed % 2**32).repeat()
            self._shuffled = order.map_with_index(
                lambda n, at: source.in_epoch(at, n // len(source))
            )
        self._layout, self._batch_size, self._shard = layout, batch_size, shard
        # The start of the order is in here, in case another release of Grain shuffles otherwise.
        start = [self._shuffled[number].inputs.tolist() for number in range(16)]
        self._fingerprint = hashlib.sha256(repr((source.digest, seed, start)).encode()).hexdigest()
        self._go_to(0)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, np.ndarray]:
        rows = list(itertools.islice(self._rows, self._batch_size))
        self._used += sum(map(len, rows))
        return self._layout.to_batch(_own_rows(rows, self._shard))

    def get_state(self) -> dict[str, Any]:
        return {"fingerprint": self._fingerprint, "examples": self._used}

    def set_state(self, state: Mapping[str, Any]) -> None:
        if state["fingerprint"] != self._fingerprint:
            raise ValueError("the data, its vocabulary or the seed has changed.")
        self._go_to(state["examples"])

    def _go_to(self, used: int) -> None:
        self._used = used
        examples: Any = map(self._shuffled.__getitem__, itertools.count(used))
        self._rows = self._layout.fill_rows(examples)


def batches_in_order(
    source: Source, size: int, layout: Layout, batch_size: int, *, shard: Shard
) -> Iterator[dict[str, np.ndarray]]:
    """Yields the first `size` examples once. The last batch may be short, and a shard empty."""
    remaining = layout.fill_rows(map(source.__getitem__, range(size)))
    while rows := list(itertools.islice(remaining, batch_size)):
        yield layout.to_batch(_own_rows(rows, shard))


def _own_rows(rows: Sequence[Row], shard: Shard) -> Sequence[Row]:
    index, count = shard
    return rows[len(rows) * index // count : len(rows) * (index + 1) // count]
