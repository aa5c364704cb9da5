"""T5's layers. Parameters have T5X's names, shapes and logical axes.

Shapes: B batch, Q and K lengths, E embedding, H heads, D head size.
"""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from t5x_metrics._src.models.blocks import (
    ACTIVATIONS,
    BLOCK,
    as_rows,
    attend_up_to,
    attention_logits,
    on_cpu,
    times_transposed,
    weighted_values,
)
from t5x_metrics._src.models.lora import adapted, unboxed
from t5x_metrics._src.models.t5.config import T5Config

KeysAndValues = tuple[jax.Array, jax.Array]  # Each [B, H, K, D].


class Layer(nn.Module):
    config: T5Config
    dtype: Any
    dropout_rate: float

    @nn.nowrap
    def child(self, cls: Any, *args: Any, **kwargs: Any) -> Any:
        return cls(self.config, self.dtype, self.dropout_rate, *args, **kwargs)

    @nn.nowrap
    def repeated(self, layer: "Layer", *args: Any, method: Any = None, remat: bool = False) -> Any:
        """Calls one of a stack of equal layers, which is traced once for all of them if it can be.

        With dropout it cannot, since each layer's keys come from its name.
        """
        method = method or type(layer).__call__
        if self.is_initializing():
            return method(layer, *args)
        nameless = type(layer)(self.config, self.dtype, self.dropout_rate, parent=None)
        apply = functools.partial(_apply, nameless, method)

        def call(layer: Layer, *args: Any) -> Any:
            if layer.dropout_rate and layer.has_rng("dropout"):
                return method(layer, *args)
            return apply(layer.variables, *args)

        if not remat:
            return call(layer, *args)
        if not on_cpu():
            return nn.remat(call)(layer, *args)
        # On a CPU, XLA merges a recomputation with the first one, unless a branch keeps them apart.
        always = jax.lax.optimization_barrier(jnp.bool_(True))
        shapes = jax.eval_shape(apply, layer.variables, *args)
        return nn.cond(
            always, nn.remat(call), lambda *_: jax.tree.map(jnp.zeros_like, shapes), layer, *args
        )

    @nn.nowrap
    def weight(self, name: str, stddev: float, **sizes_by_axis: int) -> jax.Array:
        init = nn.with_partitioning(nn.initializers.normal(stddev), tuple(sizes_by_axis))
        return unboxed(
            self.param(name, init, tuple(sizes_by_axis.values()), jnp.float32, unbox=False)
        )

    @nn.nowrap
    def dropout(self, x: jax.Array) -> jax.Array:
        """As in T5, one mask serves all positions, which makes it cheap."""
        if not (self.dropout_rate and self.has_rng("dropout")):
            return x
        shape = (*x.shape[:-2], 1, x.shape[-1])
        keep = jax.random.bernoulli(self.make_rng("dropout"), 1 - self.dropout_rate, shape)
        return jnp.where(keep, x / (1 - self.dropout_rate), 0)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _apply(layer: Layer, method: Any, variables: Any, *args: Any) -> Any:
    return layer.apply(variables, *args, method=method)


class Dense(Layer):
    axes: tuple[str, str]
    features: int
    gain: float = 1.0

    @nn.compact
    def __call__(self, x: jax.Array, result_type: Any = None) -> jax.Array:
        sizes = dict(zip(self.axes, (x.shape[-1], self.features), strict=True))
        kernel = self.weight("kernel", self.gain / math.sqrt(x.shape[-1]), **sizes)
        if self.has_variable("transposed", "kernel"):  # The kernel, transposed ahead of decoding.
            y = times_transposed(as_rows(x), self.get_variable("transposed", "kernel"), result_type)
        else:
            y = jnp.dot(as_rows(x), kernel.astype(self.dtype), preferred_element_type=result_type)
        return self.adapted(y.reshape(*x.shape[:-1], -1), x)

    def adapted(self, y: jax.Array, x: jax.Array) -> jax.Array:
        own = self.variables.get("params", {})
        return adapted(as_rows(y), as_rows(x), own, self.config.lora).reshape(y.shape)


class RMSNorm(Layer):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        init = nn.with_partitioning(nn.initializers.ones, ("embed",))
        scale = unboxed(self.param("scale", init, x.shape[-1:], jnp.float32, unbox=False))
        x = x.astype(jnp.float32)
        x *= jax.lax.rsqrt(jnp.square(x).mean(axis=-1, keepdims=True) + self.config.epsilon)
        return (x * scale[None, None]).astype(self.dtype)


class Embedding(Layer):
    def setup(self) -> None:
        sizes = {"vocab": self.config.vocab_size, "embed": self.config.emb_dim}
        self.table = self.weight("embedding", 1.0, **sizes)

    def __call__(self, tokens: jax.Array) -> jax.Array:
        return jnp.take(self.table, tokens, axis=0).astype(self.dtype)  # NaN for an unknown id.

    def logits(self, x: jax.Array) -> jax.Array:
        x, table = x / math.sqrt(x.shape[-1]), self.table.astype(self.dtype)
        if x.shape[1] == 1 and on_cpu():
            logits = times_transposed(as_rows(x), table, jnp.float32)
        else:
            logits = jnp.einsum("re,ve->rv", as_rows(x), table, preferred_element_type=jnp.float32)
        return logits.reshape(*x.shape[:-1], -1)


class RelativePositionBias(Layer):
    bidirectional: bool

    @nn.compact
    def __call__(self, length: int) -> jax.Array:
        """Returns `[1, H, length, length]`. Offsets hold within each packed example too."""
        config = self.config
        sizes = {"heads": config.num_heads, "relpos_buckets": config.num_buckets}
        table = self.weight("rel_embedding", config.emb_dim**-0.5, **sizes)
        by_offset = table[:, self._buckets(np.arange(1 - length, length))]
        positions = jnp.arange(length)
        return by_offset[None, :, positions[None, :] - positions[:, None] + length - 1]

    @nn.nowrap
    def _buckets(self, offsets: np.ndarray) -> np.ndarray:
        """Half the buckets hold one distance each; the rest widen up to `max_distance`."""
        count = self.config.num_buckets // (2 if self.bidirectional else 1)
        distance = np.abs(offsets) if self.bidirectional else np.maximum(-offsets, 0)
        exact = count // 2
        # In float32, as the published weights were trained: some distances lie on a boundary.
        growth = np.log(np.maximum(distance, exact).astype(np.float32) / exact)
        far = growth / np.float32(math.log(self.config.max_distance / exact)) * (count - exact)
        bucket = np.where(
            distance < exact, distance, np.minimum(exact + far.astype(int), count - 1)
        )
        return bucket + count * (self.bidirectional & (offsets > 0))


class Attention(Layer):
    def setup(self) -> None:
        config = self.config
        axes, width = ("embed", "joined_kv"), config.num_heads * config.head_dim
        # T5 does not scale its logits; the queries start smaller instead.
        self.query = self.child(Dense, axes, width, gain=config.head_dim**-0.5)
        self.key = self.child(Dense, axes, width)
        self.value = self.child(Dense, axes, width)
        self.out = self.child(Dense, axes[::-1], config.emb_dim)

    def keys_and_values(self, memory: jax.Array) -> KeysAndValues:
        return self._split_heads(self.key(memory)), self._split_heads(self.value(memory))

    def __call__(
        self, x: jax.Array, memory: KeysAndValues, bias: jax.Array, last: jax.Array | None = None
    ) -> jax.Array:
        """In decoding, `memory` is filled up to index `last`."""
        queries, (keys, values) = self._split_heads(self.query(x)), memory
        if last is None or keys.shape[2] <= BLOCK or not on_cpu():
            weights = jax.nn.softmax(attention_logits(queries, keys) + bias).astype(self.dtype)
            mixed = weighted_values(self.dropout(weights), values)
        else:
            mixed = attend_up_to(last, queries, keys, values, bias)
        return self.out(mixed.reshape(*x.shape[:2], -1))

    def over_states(self, x: jax.Array, states: jax.Array, bias: jax.Array) -> jax.Array:
        """The same result with no keys and values, whose matrices are applied on the queries' side.

        That is less work if there are few queries, as when the model writes a label.
        """
        shape = self.config.emb_dim, self.config.num_heads, -1
        to_keys, to_values = (
            unboxed(dense.get_variable("params", "kernel")).astype(self.dtype).reshape(shape)
            for dense in (self.key, self.value)
        )
        queries = jnp.einsum("bhqd,ehd->bhqe", self._split_heads(self.query(x)), to_keys)
        logits = jnp.einsum("bhqe,bke->bhqk", queries, states, preferred_element_type=jnp.float32)
        weights = jax.nn.softmax(logits + bias).astype(self.dtype)
        mixed = jnp.einsum(
            "bhqe,ehd->bqhd", jnp.einsum("bhqk,bke->bhqe", weights, states), to_values
        )
        return self.out(mixed.reshape(*x.shape[:2], -1))

    @nn.nowrap
    def _split_heads(self, x: jax.Array) -> jax.Array:
        return x.reshape(*x.shape[:2], self.config.num_heads, -1).swapaxes(1, 2)


class Mlp(Layer):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        config = self.config
        names = ["wi"] if len(config.mlp_activations) == 1 else ["wi_0", "wi_1"]
        hidden: Any = math.prod(
            ACTIVATIONS[activation](
                self.child(Dense, ("embed", "mlp"), config.mlp_dim, name=name)(x)
            )
            for name, activation in zip(names, config.mlp_activations, strict=True)
        )
        return self.child(Dense, ("mlp", "embed"), config.emb_dim, name="wo")(self.dropout(hidden))
