"""Joins the processes' shards of a batch, which as an epoch ends may be short or missing."""

import hashlib
import itertools
from collections.abc import Callable, Iterable

import jax
import numpy as np

from t5x_metrics._src.base.batches import batch_size, signature, to_host
from t5x_metrics._src.base.encoding import encode
from t5x_metrics._src.base.processes import gather
from t5x_metrics._src.base.trees import Batch
from t5x_metrics._src.sharding.placement import Placement, put

_MOST_COMPARED = 16  # Batches.


def digest_of(batch: Batch) -> str:
    return hashlib.sha256(encode(jax.tree.leaves(batch))).hexdigest()


def require_own_shards(
    placement: Placement, read: Callable[[], Iterable[Batch]], data: str
) -> None:
    """Reads until the shards differ, as they usually do at once. Every process calls it."""
    shard, num_shards = placement.data_shard
    if num_shards == 1:
        return
    batches = (batch for batch in map(to_host, read()) if batch_size(batch))
    compared = 0
    for digest in itertools.chain(map(digest_of, itertools.islice(batches, _MOST_COMPARED)), [""]):
        if len(set(dict(gather((shard, digest))).values())) > 1:
            return
        compared += bool(digest)
    if compared:
        raise ValueError(
            f"Every process reads the same batches of {data}, so each example would count "
            f"{num_shards} times. Have each read only its own shard, which "
            "`Partitioner.data_shard` gives as (index, count)."
        )


def place_alone(placement: Placement, own: Batch) -> Batch | None:
    """The global batch if all shards are like this one, or `None` if that takes their rows."""
    _, num_shards = placement.data_shard
    if num_shards == 1:
        return _place_whole(placement, own)
    rows = batch_size(own) * num_shards
    splits = rows > 0 and rows % placement.mesh.shape["data"] == 0
    return placement.shard_batch(own) if splits else None


def place_together(placement: Placement, own: Batch | None, placed: Batch | None) -> Batch | None:
    """Takes what `place_alone` gave. Returns `None` if no process has a batch left.

    Every process calls it, and waits for the steps under way.
    """
    shapes = gather(None if own is None else signature(own)[1])
    if len(set(shapes)) == 1 and (own is None or placed is not None):
        return placed
    shard, _ = placement.data_shard
    by_shard = dict(gather((shard, own)))
    parts = [by_shard[index] for index in sorted(by_shard) if by_shard[index] is not None]

    def join(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
        return np.concatenate([first, *others]) if first.shape else first

    return _place_whole(placement, jax.tree.map(join, *parts))


def _place_whole(placement: Placement, batch: Batch) -> Batch:
    """Nothing is padded, since a model need not know how to ignore a row.

    Every device gets the rows that the mesh does not divide, and the step splits them unevenly.
    """
    if batch_size(batch) == 0:
        raise ValueError("A training batch has no rows. Leave it out.")
    if batch_size(batch) % placement.mesh.shape["data"]:
        return jax.tree.map(lambda x: put(x, placement.replicated), batch)
    _, num_shards = placement.data_shard
    if num_shards == 1:
        return placement.shard_batch(batch)
    return jax.tree.map(
        lambda x: put(x, placement.batch_sharding if x.shape else placement.replicated), batch
    )
