"""Where the examples and the padding are in an encoder-decoder's batch."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp

_TOKENS = {"encoder": "encoder_input_tokens", "decoder": "decoder_target_tokens"}


def segment_ids(batch: Mapping[str, jax.Array], side: str) -> jax.Array:
    """Numbers the examples in each row of the `encoder` or `decoder` from 1; padding is 0."""
    if f"{side}_segment_ids" in batch:
        return batch[f"{side}_segment_ids"]
    tokens = batch[_TOKENS[side]]
    if f"{side}_lengths" in batch:
        is_real = jnp.arange(tokens.shape[1])[None] < batch[f"{side}_lengths"][:, None]
    else:  # seqio's unpacked batches have no other sign of it.
        is_real = tokens > 0
    return is_real.astype(jnp.int32)


def encoder_inputs(batch: Mapping[str, jax.Array]) -> tuple[jax.Array, jax.Array]:
    """Returns the ids and their segments. A negative id is padding, and padding may hold any id."""
    tokens = batch["encoder_input_tokens"]
    segments = jnp.where(tokens < 0, 0, segment_ids(batch, "encoder"))
    return jnp.where(segments == 0, 0, tokens), segments


def decoder_inputs(batch: Mapping[str, jax.Array]) -> jax.Array:
    """After an ignored target, the decoder reads the padding id, as in transformers."""
    return jnp.maximum(batch["decoder_input_tokens"], 0)


def target_weights(batch: Mapping[str, jax.Array]) -> jax.Array:
    """A negative target, such as -100, is ignored whatever its weight."""
    if "decoder_loss_weights" in batch:
        weights = jnp.asarray(batch["decoder_loss_weights"], jnp.float32)
    else:
        weights = jnp.asarray(segment_ids(batch, "decoder") != 0, jnp.float32)
    return jnp.where(batch["decoder_target_tokens"] < 0, 0, weights)


def target_ids(batch: Mapping[str, jax.Array]) -> jax.Array:
    """The targets, with 0 for those that have no weight and so may hold any id."""
    return jnp.where(target_weights(batch) == 0, 0, batch["decoder_target_tokens"])
