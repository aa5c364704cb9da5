"""Attention with grouped queries.

Shapes: B batch, Q and K lengths, H heads of queries, G heads of keys and values, D head size.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp

from t5x_metrics._src.models.products import attention_logits

_MASKED = -1e30  # Finite, so that no row gives NaN.
Dropout = Callable[[jax.Array], jax.Array]


def attend(
    queries: jax.Array, keys: jax.Array, values: jax.Array, visible: jax.Array, dropout: Dropout
) -> jax.Array:
    """Takes scaled `[B, H, Q, D]` queries, `[B, G, K, D]` keys and values, and `[B, Q, K]`."""
    size, groups, length, head_dim = keys.shape
    # The queries that share a head of keys are the rows of one product.
    logits = attention_logits(queries.reshape(size, groups, -1, head_dim), keys)
    logits = jnp.where(visible[:, None], logits.reshape(*queries.shape[:3], length), _MASKED)
    weights = dropout(jax.nn.softmax(logits).astype(values.dtype))
    mixed = jnp.einsum("bgqk,bgkd->bgqd", weights.reshape(size, groups, -1, length), values)
    return mixed.reshape(queries.shape)
