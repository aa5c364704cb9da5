"""A decoder's parameters: their names, logical axes and first values.

Those under `layers/` are stacked over the depth, on a first axis named `layers`.
"""

import flax.linen as nn
import flax.traverse_util
import jax
import jax.numpy as jnp

from t5x_metrics._src.base.trees import PyTree
from t5x_metrics._src.models.decoder.config import DecoderConfig

Axes = dict[str, int]  # The size of each logical axis, in order.


def axes_by_name(config: DecoderConfig) -> dict[str, Axes]:
    embed, vocab = {"embed": config.emb_dim}, {"vocab": config.vocab_size}
    axes = {"token_embedder/embedding": vocab | embed}
    if config.is_gpt2:
        axes["position_embedder/embedding"] = {"positions": config.max_length} | embed
    for name, of_one_layer in _layer(config).items():
        axes[f"layers/{name}"] = {"layers": config.num_layers} | of_one_layer
    axes |= _norm(config, "final_norm", embed)
    if not config.logits_via_embedding:
        axes["logits_dense/kernel"] = embed | vocab
    return axes


def initial_params(config: DecoderConfig, rng: jax.Array) -> PyTree:
    """Draws them as transformers does, boxed with their logical axes."""
    params: dict[str, PyTree] = {}
    for number, (name, axes) in enumerate(axes_by_name(config).items()):
        shape = tuple(axes.values())
        if name.endswith(("/kernel", "/embedding")):
            stddev = config.initializer_range
            if config.is_gpt2 and name.endswith(("/out/kernel", "/down/kernel")):
                stddev /= (2 * config.num_layers) ** 0.5
            value = stddev * jax.random.normal(jax.random.fold_in(rng, number), shape, jnp.float32)
        else:
            value = jnp.full(shape, name.endswith("/scale") and not config.is_gemma, jnp.float32)
        params[name] = nn.Partitioned(value, tuple(axes))
    return flax.traverse_util.unflatten_dict(params, sep="/")


def _layer(config: DecoderConfig) -> dict[str, Axes]:
    embed, mlp = {"embed": config.emb_dim}, {"mlp": config.mlp_dim}
    axes: dict[str, Axes] = {}

    def heads(count: int) -> Axes:
        return {"joined_kv": count * config.head_dim}

    def add_dense(name: str, inputs: Axes, outputs: Axes, has_bias: bool) -> None:
        axes[f"{name}/kernel"] = inputs | outputs
        if has_bias or config.is_gpt2:
            axes[f"{name}/bias"] = outputs

    counts = {"query": config.num_heads, "key": config.num_kv_heads, "value": config.num_kv_heads}
    if config.is_gpt2:
        counts = {"query_key_value": sum(counts.values())}
    is_qwen2 = config.family == "qwen2"
    for name, count in counts.items():
        add_dense(f"attention/{name}", embed, heads(count), config.attention_bias or is_qwen2)
    add_dense("attention/out", heads(config.num_heads), embed, config.attention_bias)
    for name in ["up"] if config.is_gpt2 else ["gate", "up"]:
        add_dense(f"mlp/{name}", embed, mlp, config.mlp_bias)
    add_dense("mlp/down", mlp, embed, config.mlp_bias)

    for place in ["pre", "post"] if config.is_gemma else ["pre"]:
        axes |= _norm(config, f"{place}_attention_norm", embed)
        axes |= _norm(config, f"{place}_mlp_norm", embed)
    if config.family == "qwen3" or config.is_gemma:
        axes |= _norm(config, "attention/query_norm", {"kv": config.head_dim})
        axes |= _norm(config, "attention/key_norm", {"kv": config.head_dim})
    return axes


def _norm(config: DecoderConfig, name: str, axes: Axes) -> dict[str, Axes]:
    return {f"{name}/{part}": axes for part in (["scale", "bias"] if config.is_gpt2 else ["scale"])}
