"""Computes a function of each position a chunk at a time, so that few logits exist at once."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from t5x_metrics._src.models.products import on_cpu

_CPU_LOGITS, _ACCELERATOR_LOGITS = 2**24, 2**27  # On a device at once: 64 MB, and 512 MB.
_FEWEST_TOKENS = 128  # With fewer, reading the output head would take longer than the product.


def map_wanted(
    function: Callable[..., Any], arrays: Sequence[jax.Array], wanted: jax.Array, vocab_size: int
) -> Any:
    """Returns `function(*arrays)`, all `[B, T, ...]`, but perhaps with 0 where not `wanted`.

    The backward pass computes each chunk again. A chunk is some columns of every row, so the rows
    stay on their devices. Wanted positions go first, and a chunk that has none is skipped.
    """
    size, width = wanted.shape
    logits = _CPU_LOGITS if on_cpu() else _ACCELERATOR_LOGITS
    shards = jax.sharding.get_abstract_mesh().shape.get("data", 1)
    most_columns = max(1, max(logits // vocab_size, _FEWEST_TOKENS) * shards // size)
    count = -(-width // most_columns)
    if count == 1:
        return function(*arrays)
    columns = -(-width // count)
    order = jnp.argsort(~wanted, axis=1, stable=True)

    def in_chunks(array: jax.Array) -> jax.Array:
        padding = [(0, 0), (0, count * columns - width)] + [(0, 0)] * (array.ndim - 2)
        padded = jnp.pad(_reordered(array, order), padding)
        return padded.reshape(size, count, columns, *array.shape[2:]).swapaxes(0, 1)

    def joined(chunks: jax.Array) -> jax.Array:
        rows = chunks.swapaxes(0, 1).reshape(size, -1)
        return _reordered(rows, jnp.argsort(order, axis=1))

    def skip(*chunk: jax.Array) -> Any:
        return jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *chunk))

    @jax.checkpoint
    def compute(of_chunk: Any) -> Any:
        is_needed, chunk = of_chunk
        return jax.lax.cond(is_needed, function, skip, *chunk)

    is_needed = jnp.arange(count) * columns < wanted.sum(axis=1).max()
    results = jax.lax.map(compute, (is_needed, [in_chunks(array) for array in arrays]))
    return jax.tree.map(joined, results)


def _reordered(array: jax.Array, order: jax.Array) -> jax.Array:
    return jax.vmap(lambda row, indices: row[indices])(array, order)
