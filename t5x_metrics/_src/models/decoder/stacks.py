"""Takes layers out of stacked parameters, in the ways that XLA runs fastest on a CPU."""

from typing import Any

import flax.traverse_util
import jax
import jax.numpy as jnp

from t5x_metrics._src.base.trees import PyTree
from t5x_metrics._src.models.blocks import on_cpu

_SHORTEST_DECODING = 16  # Fewer tokens would not repay a copy of the layers.
_LARGEST_COPY = 2**31  # In bytes.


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
