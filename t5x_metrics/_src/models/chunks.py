"""Computes a function of each position a chunk at a time, so that few logits exist at once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from t5x_metrics._src.models.blocks import on_cpu

_CPU_LOGITS, _ACCELERATOR_LOGITS = 2**24, 2**27  # On a device at once: 64 MB, and 512 MB.
_FEWEST_TOKENS = 128  # With fewer, reading the output head would take longer than the product.


def map_wanted(
    function: Callable[..., Any], arrays: Sequence[jax.Array], wanted: jax.Array, vocab_size: int
) -> Any:
    """Returns `function(*arrays)`, all `[B, T, ...]`, but perhaps with 0 where not `wanted`.

    The backward pass computes each chunk again. A chunk has as many positions of each device's
    rows, so these stay there. Wanted positions go first, and a chunk that has none is skipped.
    """
    logits = _CPU_LOGITS if on_cpu() else _ACCELERATOR_LOGITS
    shape = wanted.shape
    shards = math.gcd(jax.sharding.get_abstract_mesh().shape.get("data", 1), shape[0])
    width = wanted.size // shards
    count = -(-width // max(logits // vocab_size, _FEWEST_TOKENS))
    if count == 1:
        return function(*arrays)
    columns = -(-width // count)
    wanted = wanted.reshape(shards, width)
    order = jnp.argsort(~wanted, axis=1, stable=True)

    def in_chunks(array: jax.Array) -> jax.Array:
        features = array.shape[2:]
        padding = [(0, 0), (0, count * columns - width)] + [(0, 0)] * len(features)
        padded = jnp.pad(_reordered(array.reshape(shards, width, *features), order), padding)
        return padded.reshape(shards, count, columns, *features).swapaxes(0, 1)

    def joined(chunks: jax.Array) -> jax.Array:
        rows = chunks.swapaxes(0, 1).reshape(shards, -1)
        return _reordered(rows, jnp.argsort(order, axis=1)).reshape(shape)

    def skip(*chunk: jax.Array) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *chunk))

    @jax.checkpoint
    def compute(of_chunk: Any) -> Any:
        is_needed, chunk = of_chunk
        # Without this one, the branch would pass copies of the output head to its gradient.
        return jax.lax.cond(is_needed, jax.checkpoint(function), skip, *chunk)

    is_needed = jnp.arange(count) * columns < wanted.sum(axis=1).max()
    results = jax.lax.map(compute, (is_needed, [in_chunks(array) for array in arrays]))
    return jax.tree.map(joined, results)


def _reordered(array: jax.Array, order: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, indices: row[indices])(array, order)
