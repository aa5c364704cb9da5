"""Causal attention with grouped queries.

Shapes: B batch, Q and K lengths, H heads of queries, G heads of keys and values, D head size.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from t5x_metrics._src.models.blocks import attention_logits, on_cpu
from t5x_metrics._src.models.decoder.dropout import dropout, fold

_MASKED = -1e30  # Finite, so that no row gives NaN.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 128, 1024  # The queries whose weights exist at once.
_SPANS = 4  # Each reads only the keys up to its end, and is compiled apart.


def attend(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    visible: jax.Array,
    dropout_rate: float = 0.0,
    rng: jax.Array | None = None,
) -> jax.Array:
    """Takes scaled `[B, H, Q, D]` queries, `[B, G, K, D]` keys and values, and a `[B, Q, K]` mask.

    There is one query, or one for each key, which then sees none of the later keys.
    """
    if (rng is None or not dropout_rate) and _suits_cudnn(queries):
        return _fused(queries, keys, values, visible, "cudnn")
    at_once = functools.partial(_at_once, dropout_rate=dropout_rate)
    length, block = queries.shape[2], _CPU_BLOCK if on_cpu() else _ACCELERATOR_BLOCK
    if length <= 2 * block:
        return at_once(queries, keys, values, visible, rng)

    count = -(-length // block)
    block = -(-length // count)
    queries, visible = _in_blocks(queries, 2, count, block), _in_blocks(visible, 1, count, block)

    def of_span(first: int, last: int) -> jax.Array:
        end = last * block
        seen = keys[:, :, :end], values[:, :, :end]

        @functools.partial(jax.checkpoint, prevent_cse=False)
        def of_block(parts: Any) -> jax.Array:
            own_queries, own_visible, number = parts
            return at_once(own_queries, *seen, own_visible, fold(rng, number))

        parts = queries[first:last], visible[first:last, :, :, :end], jnp.arange(first, last)
        return jax.lax.map(of_block, parts)

    step = -(-count // _SPANS)
    spans = [of_span(first, min(first + step, count)) for first in range(0, count, step)]
    mixed = jnp.moveaxis(jnp.concatenate(spans), 0, 2)
    return mixed.reshape(*mixed.shape[:2], count * block, -1)[:, :, :length]


def _in_blocks(array: jax.Array, axis: int, count: int, block: int) -> jax.Array:
    padding = [(0, 0)] * array.ndim
    padding[axis] = 0, count * block - array.shape[axis]
    shape = *array.shape[:axis], count, block, *array.shape[axis + 1 :]
    return jnp.moveaxis(jnp.pad(array, padding).reshape(shape), axis, 0)


def _at_once(
    queries: jax.Array,
    keys: jax.Array,
    values: jax.Array,
    visible: jax.Array,
    rng: jax.Array | None,
    dropout_rate: float,
) -> jax.Array:
    size, groups, length, head_dim = keys.shape
    # The queries that share a head of keys are the rows of one product.
    logits = attention_logits(queries.reshape(size, groups, -1, head_dim), keys)
    logits = jnp.where(visible[:, None], logits.reshape(*queries.shape[:3], length), _MASKED)
    weights = dropout(jax.nn.softmax(logits).astype(values.dtype), dropout_rate, rng)
    mixed = jnp.einsum("bgqk,bgkd->bgqd", weights.reshape(size, groups, -1, length), values)
    return mixed.reshape(queries.shape)


def _suits_cudnn(queries: jax.Array) -> bool:
    """Its flash attention is the only `dot_product_attention` that can beat `_at_once`.

    It needs bfloat16 and an Ampere GPU or later, and refuses some ways to shard its mask.
    """
    if queries.dtype != jnp.bfloat16 or jax.default_backend() != "gpu" or jax.device_count() > 1:
        return False
    capability = str(getattr(jax.devices()[0], "compute_capability", ""))  # AMD's is a name.
    is_ampere_or_later = capability.replace(".", "").isdigit() and float(capability) >= 8
    length, head_dim = queries.shape[2:]
    return is_ampere_or_later and length % 128 == 0 and head_dim in (64, 128)


def _fused(
    queries: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array, implementation: Any
) -> jax.Array:
    by_position = queries.swapaxes(1, 2), keys.swapaxes(1, 2), values.swapaxes(1, 2)
    mixed = jax.nn.dot_product_attention(
        *by_position, mask=visible[:, None], scale=1.0, implementation=implementation
    )
    return mixed.swapaxes(1, 2)
