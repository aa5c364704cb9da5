"""The decoder-only network, as functions of its parameters. One layer is scanned over the depth.

Shapes: B batch, T tokens, K keys, E embedding, G heads of keys and values, D head size.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from t5x_metrics._src.base.trees import PyTree
from t5x_metrics._src.models.blocks import ACTIVATIONS, dense
from t5x_metrics._src.models.decoder.attention import attend
from t5x_metrics._src.models.decoder.config import DecoderConfig, rotate
from t5x_metrics._src.models.decoder.dropout import dropout, fold
from t5x_metrics._src.models.decoder.stacks import read_late

Cache = tuple[jax.Array, jax.Array]  # Keys and values, each [B, layers, G, K, D] or one layer's.
# Without `remat`, a layer keeps only these for the backward pass. The rest is cheap to compute.
_PRODUCTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    jax.checkpoint_policies.save_only_these_names("attended"),
)


class Layout(NamedTuple):
    """Where a pass's tokens are, and which keys they may see."""

    positions: jax.Array  # [B, T]
    key_positions: jax.Array  # [B, K]
    visible: jax.Array  # [B, T, K], before any sliding window.
    first_slot: Any = 0  # Where the tokens go in the cache, if there is one.


class _View(NamedTuple):
    """A layout as one layer has it."""

    visible: jax.Array
    rotation: jax.Array | None


@dataclasses.dataclass(frozen=True)
class Network:
    config: DecoderConfig
    dtype: Any
    remat: bool

    def states(
        self,
        params: PyTree,
        tokens: jax.Array,
        layout: Layout,
        rng: jax.Array | None = None,
        cache: Cache | None = None,
    ) -> tuple[jax.Array, Any]:
        """Returns the `[B, T, E]` inputs of the output head, and the cache with these tokens."""
        config = self.config
        full, sliding = self._views(layout)
        is_sliding = np.isin(np.arange(config.num_layers), config.sliding_layers)

        def run_layer(carried: Any, of_layer: Any) -> tuple[Any, None]:
            sliced, number, slides = of_layer
            view = full
            if config.sliding_layers:
                view = jax.tree.map(functools.partial(jnp.where, slides), sliding, full)
            x, cache = carried
            own = read_late(params["layers"], sliced, number)
            own_rng = fold(rng, number + 1)
            return self._layer(own, x, view, number, own_rng, cache, layout.first_slot), None

        x = self._embed(params, tokens, layout.positions)
        x = dropout(x, config.embedding_dropout, fold(rng, 0))
        policy = None if self.remat else _PRODUCTS
        step = jax.checkpoint(run_layer, prevent_cse=False, policy=policy)
        by_layer = params["layers"], jnp.arange(config.num_layers), is_sliding
        (x, cache), _ = jax.lax.scan(step, (x, cache), by_layer)
        return self._norm(params["final_norm"], x), cache

    def unrolled_states(
        self, params: PyTree, tokens: jax.Array, layout: Layout, cache: list[Cache]
    ) -> tuple[jax.Array, list[Cache]]:
        """The same, for `unstacked` parameters and a cache for each layer."""
        full, sliding = self._views(layout)
        run_layer = jax.jit(self._layer)  # Traced once for all.
        x, updated = self._embed(params, tokens, layout.positions), []
        for number, (own, own_cache) in enumerate(zip(params["layers"], cache, strict=True)):
            view = sliding if number in self.config.sliding_layers else full
            x, own_cache = run_layer(own, x, view, number, None, own_cache, layout.first_slot)
            updated.append(own_cache)
        return self._norm(params["final_norm"], x), updated

    def logits(self, params: PyTree, states: jax.Array) -> jax.Array:
        head = dict(params.get("logits_dense", {}))
        if self.config.logits_via_embedding:
            head["kernel"] = params["token_embedder"]["embedding"].T
        logits, cap = self._dense(head, states, jnp.float32), self.config.logit_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)

    def empty_cache(self, size: int, length: int) -> Cache:
        config = self.config
        shape = size, config.num_layers, config.num_kv_heads, length, config.head_dim
        return jnp.zeros(shape, self.dtype), jnp.zeros(shape, self.dtype)

    def _embed(self, params: PyTree, tokens: jax.Array, positions: jax.Array) -> jax.Array:
        """An unknown id or position gives NaN."""
        config = self.config
        x = jnp.take(params["token_embedder"]["embedding"], tokens, axis=0).astype(self.dtype)
        if config.is_gpt2:
            table = params["position_embedder"]["embedding"]
            return x + jnp.take(table, positions, axis=0).astype(self.dtype)
        if config.pad_id is not None:
            x = jnp.where(tokens[..., None] == config.pad_id, jax.lax.stop_gradient(x), x)
        return x * math.sqrt(config.emb_dim) if config.is_gemma else x

    def _views(self, layout: Layout) -> tuple[_View, _View]:
        """That of layers which see everything, and that of the sliding ones."""
        config, positions = self.config, layout.positions
        rotation = None if config.is_gpt2 else config.rope.rotation(positions, config.head_dim)
        full = _View(layout.visible, rotation)
        if not config.sliding_layers or config.sliding_window is None:
            return full, full
        if rotation is not None and config.sliding_rope:
            rotation = config.sliding_rope.rotation(positions, config.head_dim)
        is_near = positions[:, :, None] - layout.key_positions[:, None, :] < config.sliding_window
        return full, _View(layout.visible & is_near, rotation)

    def _layer(
        self,
        params: PyTree,
        x: jax.Array,
        view: _View,
        number: jax.Array,
        rng: jax.Array | None,
        cache: Cache | None,
        first_slot: Any,
    ) -> tuple[jax.Array, Any]:
        config = self.config

        def residual(y: jax.Array, norm: str, stream: int) -> jax.Array:
            y = self._norm(params[norm], y) if norm in params else y
            return dropout(y, config.residual_dropout, fold(rng, stream))

        normed = self._norm(params["pre_attention_norm"], x)
        queries, keys, values = self._heads(params["attention"], normed, view.rotation, number)
        if cache is not None:
            cache, cached = _with_tokens(cache, keys, values, number, first_slot)
            if view.visible.shape[2] > x.shape[1]:  # Else the tokens see only each other.
                keys, values = cached
        mixed = attend(queries, keys, values, view.visible, config.attention_dropout, fold(rng, 0))
        mixed = checkpoint_name(mixed, "attended")
        mixed = mixed.swapaxes(1, 2).reshape(*x.shape[:2], -1)
        x += residual(
            self._dense(params["attention"]["out"], mixed), "post_attention_norm", stream=1
        )
        normed = self._norm(params["pre_mlp_norm"], x)
        return x + residual(self._mlp(params["mlp"], normed), "post_mlp_norm", stream=2), cache

    def _heads(
        self, params: PyTree, x: jax.Array, rotation: jax.Array | None, number: jax.Array
    ) -> list[jax.Array]:
        """Returns the scaled queries, the keys and the values, each `[B, heads, T, D]`."""
        config = self.config
        if config.is_gpt2:
            ends = np.cumsum([config.num_heads, config.num_kv_heads]) * config.head_dim
            joined = jnp.split(self._dense(params["query_key_value"], x), ends, axis=-1)
        else:
            joined = [self._dense(params[name], x) for name in ("query", "key", "value")]
        queries, keys, values = (y.reshape(*x.shape[:2], -1, config.head_dim) for y in joined)
        if "query_norm" in params:
            queries = self._norm(params["query_norm"], queries)
            keys = self._norm(params["key_norm"], keys)
        if rotation is not None:
            queries, keys = rotate(queries, rotation), rotate(keys, rotation)
        queries *= (config.attention_divisor or config.head_dim) ** -0.5
        if config.scale_by_depth:
            queries /= (number + 1).astype(self.dtype)
        return [y.swapaxes(1, 2) for y in (queries, keys, values)]

    def _mlp(self, params: PyTree, x: jax.Array) -> jax.Array:
        activation, up = ACTIVATIONS[self.config.activation], self._dense(params["up"], x)
        hidden = (
            activation(self._dense(params["gate"], x)) * up if "gate" in params else activation(up)
        )
        return self._dense(params["down"], hidden)

    def _dense(self, params: PyTree, x: jax.Array, result_type: Any = None) -> jax.Array:
        return dense(params, x, result_type, self.config.lora)

    def _norm(self, params: PyTree, x: jax.Array) -> jax.Array:
        """LayerNorm if it has a bias, and else RMSNorm."""

        def broadcast(name: str) -> jax.Array:
            return jnp.broadcast_to(params[name].astype(jnp.float32), x.shape)

        y = x.astype(jnp.float32)
        if "bias" in params:
            y -= y.mean(axis=-1, keepdims=True)
        y *= jax.lax.rsqrt(jnp.square(y).mean(axis=-1, keepdims=True) + self.config.epsilon)
        y *= 1 + broadcast("scale") if self.config.is_gemma else broadcast("scale")
        return (y + broadcast("bias") if "bias" in params else y).astype(self.dtype)


def _with_tokens(
    cache: Cache, keys: jax.Array, values: jax.Array, layer: jax.Array, slot: Any
) -> tuple[Cache, Cache]:
    """Returns the cache with these tokens, and this layer's part of it."""
    write = jax.lax.dynamic_update_slice
    if cache[0].ndim == keys.ndim:  # With a layer axis of 1, XLA would copy it at each token.
        cache = write(cache[0], keys, (0, 0, slot, 0)), write(cache[1], values, (0, 0, slot, 0))
        return cache, cache
    start = 0, layer, 0, slot, 0
    cache = write(cache[0], keys[:, None], start), write(cache[1], values[:, None], start)
    return cache, (cache[0][:, layer], cache[1][:, layer])
