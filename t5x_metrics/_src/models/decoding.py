"""Decoding, for any model that gives the next logits from a token and a cache.

No row's result depends on the other rows.
"""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from t5x_metrics._src.base.arguments import require_count, require_number
from t5x_metrics._src.models.stopping import START, STOPPED

# (last tokens [rows], how many are written, cache) -> (logits [rows, vocabulary], cache)
NextLogits = Callable[[jax.Array, jax.Array, Any], tuple[jax.Array, Any]]
_UNWRITTEN = -1
_ARGMAX_BLOCK = 128


class Ending(NamedTuple):
    """What ends a row."""

    length: int
    eos_ids: tuple[int, ...]  # The first stands for them all in the output.
    stops: np.ndarray | None = None  # A `stop_table`.
    limits: jax.Array | None = None  # [B], the most tokens of each row, up to `length`.

    def is_eos(self, tokens: jax.Array) -> jax.Array:
        return jnp.isin(tokens, jnp.array(self.eos_ids, jnp.int32))

    def is_full(self, count: jax.Array) -> jax.Array:
        return count >= (jnp.array([self.length]) if self.limits is None else self.limits)

    def padded(self, tokens: jax.Array) -> jax.Array:
        """Each row's text, then EOS if there is room, then zeros."""
        endings = jnp.cumsum(self.is_eos(tokens) | (tokens == _UNWRITTEN), axis=1)
        eos_id = self.eos_ids[0] if self.eos_ids else 0
        return jnp.select([endings == 0, endings == 1], [tokens, eos_id], 0)


@dataclasses.dataclass(frozen=True)
class Decoding:
    """Greedy decoding, sampling or beam search. `T5Model` describes the settings."""

    beam_size: int
    length_penalty: float
    temperature: float
    sampling_seed: int
    top_k: int | None
    top_p: float | None

    def __post_init__(self) -> None:
        require_count("beam_size", self.beam_size)
        require_number("length_penalty", self.length_penalty)
        require_number("temperature", self.temperature)
        require_count("sampling_seed", self.sampling_seed, least=0)
        if self.top_k is not None:
            require_count("top_k", self.top_k, least=0)
        top_p: Any = 1 if self.top_p is None else self.top_p
        if not isinstance(top_p, numbers.Real) or not 0 < float(top_p) <= 1:
            raise ValueError(f"`top_p` must be a number above 0 and at most 1, not {top_p!r}.")
        if self.beam_size > 1 and self.temperature:
            raise ValueError("Beam search does not sample. Set BEAM_SIZE or TEMPERATURE, not both.")
        if (self.top_k or top_p != 1) and not self.temperature:
            raise ValueError(
                "`top_k` (TOP_K) and `top_p` (TOP_P) only limit sampling. Set `temperature` "
                "(TEMPERATURE) above 0 too, such as to 1."
            )

    def run(
        self,
        next_logits: NextLogits,
        cache: Any,
        ending: Ending,
        example_ids: jax.Array,
        first_logits: jax.Array | None = None,
    ) -> tuple[jax.Array, jax.Array]:
        """Returns `[B, length]` tokens, padded with 0 after EOS, and their `[B]` log-likelihoods.

        The cache's first axis holds each example's beams side by side. Decoding starts from the
        `[B, vocabulary]` `first_logits` if they are known, and else by reading token 0.
        """
        if self.beam_size > 1:
            shape = len(example_ids), self.beam_size
            tokens, scores = _beam_search(
                next_logits, cache, shape, ending, self.length_penalty, first_logits
            )
        else:
            key_of = functools.partial(jax.random.fold_in, jax.random.key(self.sampling_seed))
            keys = jax.vmap(key_of)(example_ids)
            tokens, scores = _sample(next_logits, cache, keys, ending, self._choose, first_logits)
        return ending.padded(tokens), scores

    def _choose(self, key: jax.Array, logits: jax.Array) -> jax.Array:
        """Takes one row. Tokens that tie with the last one kept are kept too."""
        if not self.temperature:
            return _argmax(logits)
        logits /= self.temperature
        if self.top_k and self.top_k < len(logits):
            highest, _ = jax.lax.top_k(logits, self.top_k)
            logits = jnp.where(logits < highest.min(), -jnp.inf, logits)
        if self.top_p is not None and self.top_p < 1:
            logits = jnp.where(_in_nucleus(jax.nn.softmax(logits), self.top_p), logits, -jnp.inf)
        return jax.random.categorical(key, logits)


def _argmax(logits: jax.Array) -> jax.Array:
    """A CPU finds a maximum twenty times faster than its index, so this finds the block first."""
    padded = jnp.pad(logits, (0, -len(logits) % _ARGMAX_BLOCK), constant_values=-jnp.inf)
    blocks = padded.reshape(-1, _ARGMAX_BLOCK)
    best = blocks.max(axis=1).argmax()
    return best * _ARGMAX_BLOCK + blocks[best].argmax()


def _in_nucleus(probabilities: jax.Array, mass: float) -> jax.Array:
    """Finds the highest threshold that keeps `mass`, bit by bit, which is faster than sorting."""
    bits = jax.lax.bitcast_convert_type(probabilities, jnp.int32)  # Ordered as the floats are.

    def try_bit(index: jax.Array, threshold: jax.Array) -> jax.Array:
        higher = threshold | (1 << (29 - index)).astype(jnp.int32)  # 1.0 is below 2 ** 30.
        return jnp.where(probabilities.sum(where=bits >= higher) >= mass, higher, threshold)

    return bits >= jax.lax.fori_loop(0, 30, try_bit, jnp.int32(0))


def _blank(shape: tuple[int, ...], length: int) -> jax.Array:
    """Column 0 is the start token."""
    return jnp.full((*shape, length + 1), _UNWRITTEN, jnp.int32).at[..., 0].set(0)


class _Samples(NamedTuple):
    position: jax.Array
    tokens: jax.Array  # [B, length + 1]
    scores: jax.Array  # [B]
    ended: jax.Array  # [B]
    stop_states: jax.Array  # [B]
    cache: Any


def _sample(
    next_logits: NextLogits,
    cache: Any,
    keys: jax.Array,
    ending: Ending,
    choose: Callable[[jax.Array, jax.Array], jax.Array],
    first_logits: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """Draws each row with its own key."""

    def extend(samples: _Samples) -> _Samples:
        last_tokens = jnp.maximum(samples.tokens[:, samples.position], 0)
        return add_token(samples, *next_logits(last_tokens, samples.position, samples.cache))

    def add_token(samples: _Samples, logits: jax.Array, cache: Any) -> _Samples:
        position, ended, states = samples.position, samples.ended, samples.stop_states
        step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, position)
        chosen = jax.vmap(choose)(step_keys, logits).astype(jnp.int32)
        score = _pick(logits, chosen) - jax.nn.logsumexp(logits, axis=-1)
        if ending.stops is not None:
            states = jnp.asarray(ending.stops)[states, chosen]
        ends = ending.is_eos(chosen) | ending.is_full(position + 1) | (states == STOPPED)
        return _Samples(
            position=position + 1,
            tokens=samples.tokens.at[:, position + 1].set(jnp.where(ended, _UNWRITTEN, chosen)),
            scores=samples.scores + jnp.where(ended, 0, score),
            ended=ended | ends,
            stop_states=states,
            cache=cache,
        )

    size = len(keys)
    start = _Samples(
        position=jnp.int32(0),
        tokens=_blank((size,), ending.length),
        scores=jnp.zeros(size, jnp.float32),
        ended=jnp.zeros(size, bool),
        stop_states=jnp.full(size, START, jnp.int16),
        cache=cache,
    )
    if first_logits is not None:
        start = add_token(start, first_logits, cache)
    samples = jax.lax.while_loop(lambda samples: ~samples.ended.all(), extend, start)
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


def _beam_search(
    next_logits: NextLogits,
    cache: Any,
    shape: tuple[int, int],
    ending: Ending,
    length_penalty: float,
    first_logits: jax.Array | None,
) -> tuple[jax.Array, jax.Array]:
    """Looks for the highest `log-likelihood / tokens ** length_penalty`, EOS being a token.

    A sequence that reaches its limit counts as finished. As by default in transformers, a row is
    done once `beams` sequences have finished that rank above every live beam at its present length.
    Stop texts end nothing here, since that would change which sequence wins.
    """
    size, beams = shape
    candidates_a_beam = 1 + max(1, len(set(ending.eos_ids)))  # It may end with each of them.

    def any_unfinished(search: _Search) -> jax.Array:
        return (search.position < ending.length) & ~search.done.all()

    def extend(search: _Search) -> _Search:
        last_tokens = search.tokens[:, :, search.position].ravel()
        return add_token(search, *next_logits(last_tokens, search.position, search.cache))

    def add_token(search: _Search, logits: jax.Array, cache: Any) -> _Search:
        position = search.position
        totals = search.scores[:, :, None] + jax.nn.log_softmax(logits).reshape(size, beams, -1)
        candidates = beams * min(candidates_a_beam, logits.shape[-1])
        scores, flat = jax.lax.top_k(totals.reshape(size, -1), candidates)
        parents, chosen = jnp.divmod(flat, logits.shape[-1])
        tokens = _pick(search.tokens, parents).at[:, :, position + 1].set(chosen)
        ends = ending.is_eos(chosen) | ending.is_full(position + 1)[:, None]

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

    tokens = _blank(shape, ending.length)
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
    if first_logits is not None:
        start = add_token(start, first_logits.repeat(beams, axis=0), cache)
    search = jax.lax.while_loop(any_unfinished, extend, start)
    return search.best_tokens[:, 1:], search.best_score


def _pick(array: jax.Array, indices: jax.Array) -> jax.Array:
    """Indexes each row of `array` by its own row of `indices`."""
    return jax.vmap(lambda row, index: row[index])(array, indices)
