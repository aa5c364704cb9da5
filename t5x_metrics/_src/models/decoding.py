"""Decoding, for any model that gives the next logits from a token and a cache.

Each method returns `[B, length]` tokens, padded with 0 after EOS, and their `[B]` log-likelihoods.
No row's result depends on the other rows.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

# (tokens [rows], position, cache) -> (logits [rows, vocabulary], cache)
NextLogits = Callable[[jax.Array, jax.Array, Any], tuple[jax.Array, Any]]


class _Samples(NamedTuple):
    position: jax.Array
    tokens: jax.Array  # [B, length + 1]; column 0 is the start token.
    scores: jax.Array  # [B]
    ended: jax.Array  # [B]
    cache: Any


def sample(
    next_logits: NextLogits,
    cache: Any,
    keys: jax.Array,
    length: int,
    eos_id: int,
    temperature: float,
    first_logits: jax.Array | None = None,
) -> tuple[jax.Array, jax.Array]:
    """Draws each row with its own key. At temperature 0 it takes the likeliest token.

    If `first_logits` are known already, the cache must hold position 0.
    """

    def any_unfinished(samples: _Samples) -> jax.Array:
        return (samples.position < length) & ~samples.ended.all()

    def choose(key: jax.Array, logits: jax.Array, position: jax.Array) -> jax.Array:
        if not temperature:
            return logits.argmax()
        return jax.random.categorical(jax.random.fold_in(key, position), logits / temperature)

    def extend(samples: _Samples) -> _Samples:
        last_tokens = samples.tokens[:, samples.position]
        return add_token(samples, *next_logits(last_tokens, samples.position, samples.cache))

    def add_token(samples: _Samples, logits: jax.Array, cache: Any) -> _Samples:
        position, ended = samples.position, samples.ended
        chosen = jax.vmap(choose, (0, 0, None))(keys, logits, position).astype(jnp.int32)
        score = _pick(logits, chosen) - jax.nn.logsumexp(logits, axis=-1)
        return _Samples(
            position=position + 1,
            tokens=samples.tokens.at[:, position + 1].set(jnp.where(ended, 0, chosen)),
            scores=samples.scores + jnp.where(ended, 0, score),
            ended=ended | (chosen == eos_id),
            cache=cache,
        )

    size = len(keys)
    start = _Samples(
        position=jnp.int32(0),
        tokens=jnp.zeros((size, length + 1), jnp.int32),
        scores=jnp.zeros(size, jnp.float32),
        ended=jnp.zeros(size, bool),
        cache=cache,
    )
    if first_logits is not None:
        start = add_token(start, first_logits, cache)
    samples = jax.lax.while_loop(any_unfinished, extend, start)
    return samples.tokens[:, 1:], samples.scores


class _Search(NamedTuple):
    position: jax.Array
    tokens: jax.Array  # [B, beams, length + 1], the likeliest beam first.
    scores: jax.Array  # [B, beams]
    best_tokens: jax.Array  # [B, length + 1], of the best finished sequence.
    best_score: jax.Array  # [B]
    ranks: jax.Array  # [B, beams], the highest scores of finished ones, after the length penalty.
    done: jax.Array  # [B]
    cache: Any


def beam_search(
    next_logits: NextLogits,
    cache: Any,
    shape: tuple[int, int],
    length: int,
    eos_id: int,
    length_penalty: float,
) -> tuple[jax.Array, jax.Array]:
    """Looks for the highest `log-likelihood / tokens ** length_penalty`, EOS being a token.

    `shape` is `(B, beams)`, and the cache's first axis holds each example's beams side by side.
    A sequence that reaches `length` counts as finished. As by default in transformers, a row is
    done once `beams` sequences have finished that rank above every live beam at its present length.
    """
    size, beams = shape

    def any_unfinished(search: _Search) -> jax.Array:
        return (search.position < length) & ~search.done.all()

    def extend(search: _Search) -> _Search:
        position = search.position
        logits, cache = next_logits(search.tokens[:, :, position].ravel(), position, search.cache)
        totals = search.scores[:, :, None] + jax.nn.log_softmax(logits).reshape(size, beams, -1)
        # Twice as many as are kept, since each beam may end.
        scores, flat = jax.lax.top_k(totals.reshape(size, -1), 2 * beams)
        parents, chosen = jnp.divmod(flat, logits.shape[-1])
        tokens = _pick(search.tokens, parents).at[:, :, position + 1].set(chosen)
        ends = (chosen == eos_id) | (position + 1 == length)

        # A sequence may end only where it would otherwise have been kept.
        finished = jnp.where(ends & ~search.done[:, None], scores, -jnp.inf)[:, :beams]
        penalty = (position + 1.0) ** length_penalty
        first = finished.argmax(axis=1)
        improves = _pick(finished, first) / penalty > search.ranks[:, 0]
        ranks, _ = jax.lax.top_k(jnp.concat([search.ranks, finished / penalty], axis=1), beams)

        live_scores, live = jax.lax.top_k(jnp.where(ends, -jnp.inf, scores), beams)
        rows = (_pick(parents, live) + beams * jnp.arange(size)[:, None]).ravel()
        return _Search(
            position=position + 1,
            tokens=_pick(tokens, live),
            scores=live_scores,
            best_tokens=jnp.where(improves[:, None], _pick(tokens, first), search.best_tokens),
            best_score=jnp.where(improves, _pick(scores, first), search.best_score),
            ranks=ranks,
            done=search.done | (live_scores[:, 0] / penalty <= ranks[:, -1]),
            cache=jax.tree.map(lambda x: x[rows], cache),
        )

    tokens = jnp.zeros((size, beams, length + 1), jnp.int32)
    lowest = jnp.full(shape, -jnp.inf, jnp.float32)
    start = _Search(
        position=jnp.int32(0),
        tokens=tokens,
        scores=lowest.at[:, 0].set(0),  # All beams start alike, so only one counts.
        best_tokens=tokens[:, 0],
        best_score=jnp.full(size, jnp.nan, jnp.float32),
        ranks=lowest,
        done=jnp.zeros(size, bool),
        cache=cache,
    )
    search = jax.lax.while_loop(any_unfinished, extend, start)
    return search.best_tokens[:, 1:], search.best_score


def _pick(array: jax.Array, indices: jax.Array) -> jax.Array:
    """Indexes each row of `array` by its own row of `indices`."""
    return jax.vmap(lambda row, index: row[index])(array, indices)
