"""The decoder-only network, as functions of its parameters. One layer is scanned.

Shapes: B batch, Q and K lengths, H heads of queries, G heads of keys and values, D head size.

Shapes: B batch, T tokens, K keys, E embedding, G heads of keys and values, D head size.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import flax.traverse_util
import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name

from t5x_metrics._src.base.trees import PyTree
from t5x_metrics._src.models.blocks import ACTIVATIONS, attention_logits, dense, on_cpu
from t5x_metrics._src.models.decoder.config import DecoderConfig, rotate

_MASKED = -1e30  # Finite, so that no row gives NaN.
_CPU_BLOCK, _ACCELERATOR_BLOCK = 128, 1024  # The queries whose weights exist at once.
_SPANS = 4  # Each reads only the keys up to its end, and is compiled apart.
_SHORTEST_DECODING = 16  # Fewer tokens would not repay a copy of the layers.
_LARGEST_COPY = 2**31  # In bytes.
Cache = tuple[jax.Array, jax.Array]  # Keys and values, each [B, layers, G, K, D] or one layer's.
# Without `remat`, a layer keeps only these for the backward pass. The rest is cheap to compute.
_PRODUCTS = jax.checkpoint_policies.save_from_both_policies(
    jax.checkpoint_policies.dots_with_no_batch_dims_saveable,
    jax.checkpoint_policies.save_only_these_names("attended"),
)


def fold(rng: jax.Array | None, number: Any) -> jax.Array | None:
    return None if rng is None else jax.random.fold_in(rng, number)


def dropout(x: jax.Array, rate: float, rng: jax.Array | None) -> jax.Array:
    if not rate or rng is None:
        return x
    return jnp.where(jax.random.bernoulli(rng, 1 - rate, x.shape), x / (1 - rate), 0)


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


def read_late(stacks: PyTree, slices: PyTree, number: jax.Array) -> PyTree:
    """Returns `slices`, a scan's layer `number` of `stacks`, so that only it is ever widened.

    A CPU slices half precision as float32, and XLA would convert every layer ahead of the loop.
    """

    def read(stack: jax.Array, part: jax.Array) -> jax.Array:
        if stack.dtype.itemsize != 2 or not on_cpu():
            return part
        return _same_as(part, jax.lax.stop_gradient(stack), number)

    return jax.tree.map(read, stacks, slices)


@jax.custom_jvp
def _same_as(part: jax.Array, stack: jax.Array, number: jax.Array) -> jax.Array:
    """The gradient goes to `part`. Sent to `stack`, each layer's would be as large as all."""
    stack, number = jax.lax.optimization_barrier((stack, number))
    return stack[number]


_same_as.defjvps(lambda change, *_: change, None, None)


def repays_unstacking(params: PyTree, dtype: Any, length: int) -> bool:
    """On a CPU a scan copies each layer's weights, which for one token doubles the time."""
    size = sum(stack.size for stack in jax.tree.leaves(params["layers"])) * dtype.itemsize
    return on_cpu() and length >= _SHORTEST_DECODING and size <= _LARGEST_COPY


def unstacked(params: PyTree, dtype: Any, num_layers: int) -> PyTree:
    """Makes `layers` a list, and each kernel a `transposed` one of the activations' type."""
    stacks: dict[Any, Any] = flax.traverse_util.flatten_dict(params["layers"])

    def layer(number: int) -> PyTree:
        own = {}
        for (*module, name), stack in stacks.items():
            if name == "kernel":
                own[*module, "transposed"] = jnp.asarray(stack[number], dtype).T
            else:
                own[*module, name] = stack[number]
        return flax.traverse_util.unflatten_dict(own)

    head = dict(params.get("logits_dense", {}))
    by_token = head.pop("kernel").T if "kernel" in head else params["token_embedder"]["embedding"]
    head["transposed"] = by_token.astype(dtype)
    return {**params, "layers": list(map(layer, range(num_layers))), "logits_dense": head}


class Visibility(NamedTuple):
    """Where a pass's tokens are, and which keys they may see."""

    positions: jax.Array  # [B, T]
    key_positions: jax.Array  # [B, K]
    visible: jax.Array  # [B, T, K], before any sliding window.
    first_slot: Any = 0  # Where the tokens go in the cache, if there is one.


class _View(NamedTuple):
    """A `Visibility` as one layer has it."""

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
        visibility: Visibility,
        rng: jax.Array | None = None,
        cache: Cache | None = None,
    ) -> tuple[jax.Array, Any]:
        """Returns the `[B, T, E]` inputs of the output head, and the cache with these tokens."""
        config = self.config
        full, sliding = self._views(visibility)
        is_sliding = np.isin(np.arange(config.num_layers), config.sliding_layers)

        def run_layer(carried: Any, of_layer: Any) -> tuple[Any, None]:
            sliced, number, slides = of_layer
            view = full
            if config.sliding_layers:
                view = jax.tree.map(functools.partial(jnp.where, slides), sliding, full)
            x, cache = carried
            own = read_late(params["layers"], sliced, number)
            own_rng = fold(rng, number + 1)
            return self._layer(own, x, view, number, own_rng, cache, visibility.first_slot), None

        x = self._embed(params, tokens, visibility.positions)
        x = dropout(x, config.embedding_dropout, fold(rng, 0))
        policy = None if self.remat else _PRODUCTS
        step = jax.checkpoint(run_layer, prevent_cse=False, policy=policy)
        by_layer = params["layers"], jnp.arange(config.num_layers), is_sliding
        (x, cache), _ = jax.lax.scan(step, (x, cache), by_layer)
        return self._norm(params["final_norm"], x), cache

    def unrolled_states(
        self, params: PyTree, tokens: jax.Array, visibility: Visibility, cache: list[Cache]
    ) -> tuple[jax.Array, list[Cache]]:
        """The same, for `unstacked` parameters and a cache for each layer."""
        full, sliding = self._views(visibility)
        run_layer = jax.jit(self._layer)  # Traced once for all.
        x, updated = self._embed(params, tokens, visibility.positions), []
        for number, (own, own_cache) in enumerate(zip(params["layers"], cache, strict=True)):
            view = sliding if number in self.config.sliding_layers else full
            x, own_cache = run_layer(own, x, view, number, None, own_cache, visibility.first_slot)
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

    def _views(self, visibility: Visibility) -> tuple[_View, _View]:
        """That of layers which see everything, and that of the sliding ones."""
        config, positions = self.config, visibility.positions
        rotation = None if config.is_gpt2 else config.rope.rotation(positions, config.head_dim)
        full = _View(visibility.visible, rotation)
        if not config.sliding_layers or config.sliding_window is None:
            return full, full
        if rotation is not None and config.sliding_rope:
            rotation = config.sliding_rope.rotation(positions, config.head_dim)
        distances = positions[:, :, None] - visibility.key_positions[:, None, :]
        is_near = distances < config.sliding_window
        return full, _View(visibility.visible & is_near, rotation)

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
