"""Maps between Hugging Face's T5 config and tensors, and ours."""

import re
from collections.abc import Mapping
from typing import Any

import flax.traverse_util
import numpy as np

from t5x_metrics._src.base.lazy_arrays import Array
from t5x_metrics._src.models.blocks import OURS_BY_THEIRS, their_name
from t5x_metrics._src.models.decoding import generation_keys
from t5x_metrics._src.models.hub import GENERATION, Description
from t5x_metrics._src.models.t5.config import T5Config, tensor_names
from t5x_metrics._src.models.tensor_files import Tensors, check_tied, check_unused

# Our field, Hugging Face's key and its default.
_SIZES = (
    ("vocab_size", "vocab_size", 32128),
    ("emb_dim", "d_model", 512),
    ("num_heads", "num_heads", 8),
    ("head_dim", "d_kv", 64),
    ("mlp_dim", "d_ff", 2048),
    ("num_encoder_layers", "num_layers", 6),
    ("num_decoder_layers", "num_decoder_layers", None),
    ("num_buckets", "relative_attention_num_buckets", 32),
    ("max_distance", "relative_attention_max_distance", 128),
)
_ALIASES = {
    "hidden_size": "d_model",
    "num_attention_heads": "num_heads",
    "num_hidden_layers": "num_layers",
    "head_dim": "d_kv",
}
_FIXED = {"decoder_start_token_id": 0, "is_encoder_decoder": True, "quantization_config": None}
# Copies of the embedding, and a bias that t5-small's file has and no T5 reads.
_UNUSED = re.compile(r"lm_head\.|shared\.|\w+\.embed_tokens\.|.*EncDecAttention\.relative")


def read_config(description: Description) -> T5Config:
    for key, value in _FIXED.items():
        if description.get(key) not in (None, value):
            raise ValueError(
                f"The checkpoint's config.json sets `{key}` to {description[key]!r}, which this T5 "
                "would not obey. Bind MODEL to a model of your own."
            )
    generation = description.get(GENERATION) or description
    if start := generation.get("decoder_start_token_id"):
        raise ValueError(
            f"The checkpoint's generation_config.json sets `decoder_start_token_id` to {start!r}, "
            "and this T5 starts with 0. Bind MODEL to a model of your own."
        )
    ends = np.ravel(generation.get("eos_token_id") or ()).tolist()
    keys = dict(description)
    keys |= {key: keys[alias] for alias, key in _ALIASES.items() if alias in keys}
    sizes: dict[str, Any] = {field: keys.get(key, default) for field, key, default in _SIZES}
    sizes["num_decoder_layers"] = sizes["num_decoder_layers"] or sizes["num_encoder_layers"]
    # transformers 5 writes `tie_word_embeddings: true` for every T5, and the truth here.
    tied = description.get("scale_decoder_outputs", description.get("tie_word_embeddings", True))
    return T5Config(
        **sizes,
        mlp_activations=_read_activations(description),
        logits_via_embedding=tied and description["model_type"] != "mt5",  # mT5 never scales.
        epsilon=description.get("layer_norm_epsilon", 1e-6),
        generation=generation_keys(description),
        other_eos_ids=tuple(end for end in ends if end != 1),
    )


def _read_activations(description: Description) -> tuple[str, ...]:
    """`feed_forward_proj` only gives the defaults of the two keys that transformers reads."""
    projection = description.get("feed_forward_proj", "relu")
    default = "gelu_new" if projection == "gated-gelu" else projection.removeprefix("gated-")
    name = description.get("dense_act_fn", default)
    if name not in OURS_BY_THEIRS:
        key = "dense_act_fn" if "dense_act_fn" in description else "feed_forward_proj"
        raise ValueError(f"T5 with `{key}` {description[key]!r} is not supported.")
    is_gated = description.get("is_gated_act", projection.startswith("gated-"))
    return (OURS_BY_THEIRS[name], "linear") if is_gated else (OURS_BY_THEIRS[name],)


def write_config(config: T5Config) -> dict[str, Any]:
    activation = their_name(config.mlp_activations[0])
    is_gated = len(config.mlp_activations) == 2
    projection = f"gated-{activation.removesuffix('_new')}" if is_gated else activation
    return {
        "architectures": ["T5ForConditionalGeneration"],
        "model_type": "t5",
        **{key: getattr(config, field) for field, key, _ in _SIZES},
        "feed_forward_proj": projection,
        "dense_act_fn": activation,
        "is_gated_act": is_gated,
        "tie_word_embeddings": config.logits_via_embedding,
        "layer_norm_epsilon": config.epsilon,
        "decoder_start_token_id": 0,
        "pad_token_id": 0,
        "eos_token_id": 1,
    }


def params_from_tensors(tensors: Tensors, config: T5Config) -> dict[str, Any]:
    """Leaves out tensors that T5 never uses, such as t5-small's cross-attention bias."""
    if config.logits_via_embedding:
        check_tied(tensors.get("lm_head.weight"), tensors.get("shared.weight"))
    params, used = {}, set()
    for ours, candidates in tensor_names(config):
        name = next((f"{c}.weight" for c in candidates if f"{c}.weight" in tensors), None)
        if name is None:
            raise ValueError(
                f"The checkpoint has no tensor {candidates[0]}.weight, which its config.json "
                "calls for. It must be a whole T5ForConditionalGeneration."
            )
        params[ours] = _transposed(ours, tensors[name])
        used.add(name)
    unused = [name for name in tensors if name not in used and not _UNUSED.match(name)]
    check_unused(unused, lambda name: name.startswith(("encoder.", "decoder.")))
    return flax.traverse_util.unflatten_dict(params, sep="/")


def tensors_from_params(params: Mapping[str, Any], config: T5Config) -> dict[str, np.ndarray]:
    flat = flax.traverse_util.flatten_dict(dict(params), sep="/")
    names = {ours: candidates[0] for ours, candidates in tensor_names(config)}
    if odd := sorted(set(flat) ^ set(names)):
        raise ValueError(f"The checkpoint is no plain T5: it has or lacks the parameter {odd[0]}.")
    return {
        f"{theirs}.weight": np.ascontiguousarray(_transposed(ours, flat[ours]))
        for ours, theirs in names.items()
    }


def _transposed(ours: str, array: Array) -> Array:
    """PyTorch keeps a matrix as [out, in], and position biases as [buckets, heads]."""
    return array if ours == "token_embedder/embedding" else array.T
