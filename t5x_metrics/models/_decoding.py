"""Decoding, for any model that gives the next logits from a token and a cache."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

# (tokens [B], position, cache) -> (logits [B, vocabulary], cache)
NextLogits = Callable[[jax.Array, jax.Array, Any], tuple[jax.Array, Any]]


def greedy(
    next_logits: NextLogits, cache: Any, batch_size: int, length: int, eos_id: int
) -> tuple[jax.Array, jax.Array]:
    """Returns `[B, length]` tokens, padded with 0 after EOS, and their `[B]` log-likelihoods."""

    def any_unfinished(state: Any) -> jax.Array:
        position, _, _, ended, _ = state
        return (position < length) & ~ended.all()

    def extend(state: Any) -> Any:
        position, tokens, scores, ended, cache = state
        logits, cache = next_logits(tokens[:, position], position, cache)
        best = jnp.where(ended, 0, logits.argmax(axis=-1)).astype(jnp.int32)
        scores += jnp.where(ended, 0, logits.max(axis=-1) - jax.nn.logsumexp(logits, axis=-1))
        tokens = tokens.at[:, position + 1].set(best)
        return position + 1, tokens, scores, ended | (best == eos_id), cache

    tokens = jnp.zeros((batch_size, length + 1), jnp.int32)  # Column 0 is the start token.
    start = 0, tokens, jnp.zeros(batch_size, jnp.float32), jnp.zeros(batch_size, bool), cache
    _, tokens, scores, _, _ = jax.lax.while_loop(any_unfinished, extend, start)
    return tokens[:, 1:], scores
