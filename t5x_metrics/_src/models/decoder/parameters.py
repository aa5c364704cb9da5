"""A decoder's parameters: their axes, first values, and tensors in Hugging Face's files.

Those under `layers/` are stacked over the depth, on a first axis named `layers`.
"""

import re
from typing import Any

import flax.linen as nn
import flax.traverse_util
import jax
import jax.numpy as jnp
import numpy as np

from t5x_metrics._src.base import lazy_arrays
from t5x_metrics._src.base.trees import PyTree
from t5x_metrics._src.models.decoder.config import DecoderConfig
from t5x_metrics._src.models.lora import HEAD, Matrix
from t5x_metrics._src.models.tensor_files import Tensors, check_tied, check_unused

Axes = dict[str, int]  # The size of each logical axis, in order.
_GPT2 = {
    "token_embedder": "transformer.wte",
    "position_embedder": "transformer.wpe",
    "layers/pre_attention_norm": "transformer.h.{layer}.ln_1",
    "layers/attention/query_key_value": "transformer.h.{layer}.attn.c_attn",
    "layers/attention/out": "transformer.h.{layer}.attn.c_proj",
    "layers/pre_mlp_norm": "transformer.h.{layer}.ln_2",
    "layers/mlp/up": "transformer.h.{layer}.mlp.c_fc",
    "layers/mlp/down": "transformer.h.{layer}.mlp.c_proj",
    "final_norm": "transformer.ln_f",
    "logits_dense": "lm_head",
}
_LLAMA = {
    "token_embedder": "model.embed_tokens",
    "layers/pre_attention_norm": "model.layers.{layer}.input_layernorm",
    "layers/attention/query": "model.layers.{layer}.self_attn.q_proj",
    "layers/attention/key": "model.layers.{layer}.self_attn.k_proj",
    "layers/attention/value": "model.layers.{layer}.self_attn.v_proj",
    "layers/attention/out": "model.layers.{layer}.self_attn.o_proj",
    "layers/pre_mlp_norm": "model.layers.{layer}.post_attention_layernorm",
    "layers/mlp/gate": "model.layers.{layer}.mlp.gate_proj",
    "layers/mlp/up": "model.layers.{layer}.mlp.up_proj",
    "layers/mlp/down": "model.layers.{layer}.mlp.down_proj",
    "final_norm": "model.norm",
    "logits_dense": "lm_head",
}
_QWEN3 = _LLAMA | {
    "layers/attention/query_norm": "model.layers.{layer}.self_attn.q_norm",
    "layers/attention/key_norm": "model.layers.{layer}.self_attn.k_norm",
}
_GEMMA3 = _QWEN3 | {
    "layers/post_attention_norm": "model.layers.{layer}.post_attention_layernorm",
    "layers/pre_mlp_norm": "model.layers.{layer}.pre_feedforward_layernorm",
    "layers/post_mlp_norm": "model.layers.{layer}.post_feedforward_layernorm",
}
# transformers' name for each of our modules, by family.
MODULES = {"gpt2": _GPT2, "llama": _LLAMA, "qwen2": _LLAMA, "qwen3": _QWEN3, "gemma3_text": _GEMMA3}
_HEAD_WEIGHT = f"{HEAD}.weight"
# A tied head, and buffers that old files have: GPT-2's causal mask, and RoPE's frequencies.
_UNUSED = re.compile(r"lm_head\.weight|.*\.attn\.(masked_)?bias|.*\.inv_freq")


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


def params_from_tensors(tensors: Tensors, config: DecoderConfig) -> PyTree:
    stored_names = {_without_prefix(name): name for name in tensors}
    if config.logits_via_embedding and _HEAD_WEIGHT in tensors:
        (embedding,) = _names("token_embedder/embedding", config)
        # Of two tied tensors a file needs only one, and some writers keep the head.
        stored_names.setdefault(_without_prefix(embedding), _HEAD_WEIGHT)

    def take(theirs: str, shape: tuple[int, ...], is_transposed: bool) -> lazy_arrays.Array:
        if _without_prefix(theirs) not in stored_names:
            raise ValueError(
                f"The checkpoint has no tensor {theirs}, which its config.json calls for. It must "
                "be a whole causal language model."
            )
        tensor = tensors[stored_names.pop(_without_prefix(theirs))]
        expected = shape[::-1] if is_transposed else shape
        if tuple(tensor.shape) != expected:
            raise ValueError(
                f"The checkpoint's {theirs} has the shape {tuple(tensor.shape)}, but its "
                f"config.json calls for {expected}. Use the config.json that was saved with it."
            )
        return tensor.T if is_transposed else tensor

    params = {}
    for ours, axes in axes_by_name(config).items():
        shape = tuple(size for axis, size in axes.items() if axis != "layers")
        parts = [take(name, shape, _is_transposed(ours, config)) for name in _names(ours, config)]
        params[ours] = lazy_arrays.stack(parts) if "layers" in axes else parts[0]

    if config.logits_via_embedding:
        check_tied(tensors.get(_HEAD_WEIGHT), params["token_embedder/embedding"])
    unused = [name for name in stored_names.values() if not _UNUSED.fullmatch(name)]
    own = {_without_prefix(name).partition(".")[0] for name in MODULES[config.family].values()}
    check_unused(unused, lambda name: _without_prefix(name).partition(".")[0] in own)
    return flax.traverse_util.unflatten_dict(params, sep="/")


def tensors_from_params(params: PyTree, config: DecoderConfig) -> dict[str, np.ndarray]:
    flat: dict[Any, Any] = flax.traverse_util.flatten_dict(dict(params), sep="/")
    if odd := sorted(set(flat) ^ set(axes_by_name(config))):
        raise ValueError(
            f"The checkpoint is no plain {config.family}: it has or lacks the parameter {odd[0]}."
        )
    tensors = {}
    for ours, array in flat.items():
        parts = np.asarray(array) if ours.startswith("layers/") else [np.asarray(array)]
        for name, part in zip(_names(ours, config), parts, strict=True):
            tensors[name] = np.ascontiguousarray(part.T if _is_transposed(ours, config) else part)
    return tensors


def matrices(config: DecoderConfig) -> list[Matrix]:
    found = []
    for ours in axes_by_name(config):
        if ours.endswith("/kernel"):
            modules = tuple(name.removesuffix(".weight") for name in _names(ours, config))
            found.append(Matrix(ours.removesuffix("/kernel"), modules))
    if config.logits_via_embedding:
        found.append(Matrix("logits_dense", (HEAD,), tied_to="token_embedder/embedding"))
    return found


def _names(ours: str, config: DecoderConfig) -> list[str]:
    """The tensors of one parameter: one for each layer, or just one."""
    module, _, part = ours.rpartition("/")
    name = MODULES[config.family][module] + (".bias" if part == "bias" else ".weight")
    count = config.num_layers if ours.startswith("layers/") else 1
    return [name.format(layer=layer) for layer in range(count)]


def _is_transposed(ours: str, config: DecoderConfig) -> bool:
    """PyTorch keeps a matrix as [out, in], but for those in GPT-2's layers."""
    return ours.endswith("/kernel") and not (config.is_gpt2 and ours.startswith("layers/"))


def _without_prefix(name: str) -> str:
    """A model that was saved without its head, as GPT-2 was, has shorter names."""
    return name.removeprefix("transformer.").removeprefix("model.")
