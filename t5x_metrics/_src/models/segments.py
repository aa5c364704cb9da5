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
        is_real = tokens != 0
    return is_real.astype(jnp.int32)


def target_weights(batch: Mapping[str, jax.Array]) -> jax.Array:
    if "decoder_loss_weights" in batch:
        return jnp.asarray(batch["decoder_loss_weights"], jnp.float32)
    return jnp.asarray(segment_ids(batch, "decoder") != 0, jnp.float32)
