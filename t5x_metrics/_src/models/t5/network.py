"""The T5 encoder-decoder."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from t5x_metrics._src.models.blocks import BLOCK
from t5x_metrics._src.models.t5.layers import (
    Attention,
    Dense,
    Embedding,
    KeysAndValues,
    Layer,
    Mlp,
    RelativePositionBias,
    RMSNorm,
)

_MASKED = -1e10  # Finite, so that a row of padding gives no NaN.
Memory = KeysAndValues | jax.Array  # Or the encoder's states themselves.


class Encoded(NamedTuple):
    """The encoder's output, as each of the decoder's layers reads it."""

    by_layer: list[Memory]
    segments: jax.Array  # [B, input length]


class Context(NamedTuple):
    """What the decoder reads besides its own tokens. It is computed once for an example."""

    encoded: list[Memory]  # By layer.
    self_bias: jax.Array  # [1, H, length, length]
    cross_bias: jax.Array  # [B, 1, 1, input length]


class EncoderLayer(Layer):
    def setup(self) -> None:
        self.pre_attention_layer_norm = self.child(RMSNorm)
        self.attention = self.child(Attention)
        self.pre_mlp_layer_norm = self.child(RMSNorm)
        self.mlp = self.child(Mlp)

    def __call__(self, x: jax.Array, bias: jax.Array) -> jax.Array:
        normed = self.pre_attention_layer_norm(x)
        x += self.dropout(self.attention(normed, self.attention.keys_and_values(normed), bias))
        return x + self.dropout(self.mlp(self.pre_mlp_layer_norm(x)))


class DecoderLayer(Layer):
    def setup(self) -> None:
        self.pre_self_attention_layer_norm = self.child(RMSNorm)
        self.self_attention = self.child(Attention)
        self.pre_cross_attention_layer_norm = self.child(RMSNorm)
        self.encoder_decoder_attention = self.child(Attention)
        self.pre_mlp_layer_norm = self.child(RMSNorm)
        self.mlp = self.child(Mlp)

    def read(self, encoded: jax.Array) -> KeysAndValues:
        return self.encoder_decoder_attention.keys_and_values(encoded)

    def __call__(
        self,
        x: jax.Array,
        self_bias: jax.Array,
        encoded: Memory,
        cross_bias: jax.Array,
        cache: KeysAndValues | None,
        position: jax.Array | None,
    ) -> tuple[jax.Array, KeysAndValues]:
        normed = self.pre_self_attention_layer_norm(x)
        keys, values = self.self_attention.keys_and_values(normed)
        if cache is not None and position is not None:
            keys = jax.lax.dynamic_update_slice_in_dim(cache[0], keys, position, axis=2)
            values = jax.lax.dynamic_update_slice_in_dim(cache[1], values, position, axis=2)
        x += self.dropout(self.self_attention(normed, (keys, values), self_bias, position))
        # An example's beams attend to its input together, as the positions of one row would.
        normed = self.pre_cross_attention_layer_norm(x).reshape(len(cross_bias), -1, x.shape[-1])
        if isinstance(encoded, tuple):
            read = self.encoder_decoder_attention(normed, encoded, cross_bias)
        else:
            read = self.encoder_decoder_attention.over_states(normed, encoded, cross_bias)
        x += self.dropout(read.reshape(x.shape))
        return x + self.dropout(self.mlp(self.pre_mlp_layer_norm(x))), (keys, values)


class Encoder(Layer):
    remat: bool

    def setup(self) -> None:
        self.relpos_bias = self.child(RelativePositionBias, bidirectional=True)
        self.layers = [self.child(EncoderLayer) for _ in range(self.config.num_encoder_layers)]
        self.encoder_norm = self.child(RMSNorm)

    def __call__(self, x: jax.Array, segments: jax.Array) -> jax.Array:
        bias = self.relpos_bias(x.shape[1]) + _same_segment_bias(segments, segments)
        x = self.dropout(x)
        for layer in self.layers:
            x = self.repeated(layer, x, bias, remat=self.remat)
        return self.dropout(self.encoder_norm(x))


class Decoder(Layer):
    remat: bool

    def setup(self) -> None:
        self.relpos_bias = self.child(RelativePositionBias, bidirectional=False)
        self.layers = [self.child(DecoderLayer) for _ in range(self.config.num_decoder_layers)]
        self.decoder_norm = self.child(RMSNorm)
        self.logits_dense = self.child(Dense, ("embed", "vocab"), self.config.vocab_size)

    def causal_bias(self, length: int) -> jax.Array:
        return jnp.where(jnp.tri(length, dtype=bool)[None, None], self.relpos_bias(length), _MASKED)

    def read(self, encoded: jax.Array) -> list[Memory]:
        return [self.repeated(layer, encoded, method=DecoderLayer.read) for layer in self.layers]

    def __call__(
        self,
        x: jax.Array,
        context: Context,
        caches: list[KeysAndValues] | None = None,
        position: jax.Array | None = None,
    ) -> tuple[jax.Array, list[KeysAndValues]]:
        x = self.dropout(x)
        updated = []
        for i, layer in enumerate(self.layers):
            cache = caches[i] if caches else None
            reads = context.self_bias, context.encoded[i], context.cross_bias
            x, cache = self.repeated(layer, x, *reads, cache, position, remat=self.remat)
            updated.append(cache)
        return self.dropout(self.decoder_norm(x)), updated


class T5(Layer):
    """Segment ids number the examples in a row from 1, and 0 is padding."""

    remat: bool = False

    def setup(self) -> None:
        self.token_embedder = self.child(Embedding)
        self.encoder = self.child(Encoder, self.remat)
        self.decoder = self.child(Decoder, self.remat)

    def __call__(
        self,
        inputs: jax.Array,
        input_segments: jax.Array,
        decoder_inputs: jax.Array,
        decoder_segments: jax.Array,
    ) -> jax.Array:
        """Returns float32 logits, `[B, target length, vocabulary]`."""
        encoded = self.encode(inputs, input_segments)
        states, _ = self.decode(encoded, decoder_inputs, decoder_segments)
        return self.logits(states)

    def encode(self, inputs: jax.Array, segments: jax.Array, queries: float = math.inf) -> Encoded:
        """`queries` is at most how many of the decoder's positions will read each row."""
        states = self.encoder(self.token_embedder(inputs), segments)
        length, head_dim = inputs.shape[1], self.config.head_dim
        is_less_work = queries * (head_dim + length) < length * head_dim  # In multiplications.
        if is_less_work and self.config.lora is None:  # That way reads the kernels alone.
            return Encoded([states] * self.config.num_decoder_layers, segments)
        return Encoded(self.decoder.read(states), segments)

    def decode(
        self, encoded: Encoded, inputs: jax.Array, segments: jax.Array
    ) -> tuple[jax.Array, list[KeysAndValues]]:
        """Returns the states after each of the decoder's `inputs`, and their keys and values."""
        causal = self.decoder.causal_bias(inputs.shape[1])
        context = Context(
            encoded=encoded.by_layer,
            self_bias=causal + _same_segment_bias(segments, segments),
            cross_bias=_same_segment_bias(segments, encoded.segments),
        )
        return self.decoder(self.token_embedder(inputs), context)

    def start_decoding(
        self, encoded: Encoded, length: int, beams: int
    ) -> tuple[Context, list[KeysAndValues]]:
        """Makes a cache with room for `length` tokens in each beam of each unpacked input."""
        config, segments = self.config, encoded.segments
        length += -length % BLOCK
        context = Context(
            encoded=encoded.by_layer,
            self_bias=self.decoder.causal_bias(length),
            cross_bias=_same_segment_bias(jnp.ones_like(segments[:, :1]), segments),
        )
        shape = len(segments) * beams, config.num_heads, length, config.head_dim
        return context, [(jnp.zeros(shape, self.dtype),) * 2] * config.num_decoder_layers

    def decode_token(
        self, context: Context, tokens: jax.Array, position: jax.Array, caches: list[KeysAndValues]
    ) -> tuple[jax.Array, list[KeysAndValues]]:
        """Takes each beam's token at `position`, and returns `[rows, vocabulary]` next logits."""
        row = jax.lax.dynamic_slice_in_dim(context.self_bias, position, 1, axis=2)
        embedded = self.token_embedder(tokens[:, None])
        x, caches = self.decoder(embedded, context._replace(self_bias=row), caches, position)
        return self.logits(x)[:, 0], caches

    def logits(self, x: jax.Array) -> jax.Array:
        if self.config.logits_via_embedding:
            logits = self.token_embedder.logits(x)
            return self.decoder.logits_dense.adapted(logits, x / math.sqrt(x.shape[-1]))
        return self.decoder.logits_dense(x, jnp.float32)


def _same_segment_bias(queries: jax.Array, keys: jax.Array) -> jax.Array:
    return jnp.where(queries[:, None, :, None] == keys[:, None, None, :], 0.0, _MASKED)
