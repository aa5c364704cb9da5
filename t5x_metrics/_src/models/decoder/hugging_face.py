"""The decoder families: maps between Hugging Face's `config.json` and our config."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from t5x_metrics._src.base.arguments import require_count
from t5x_metrics._src.models.blocks import OURS_BY_THEIRS, their_name
from t5x_metrics._src.models.decoder.config import DecoderConfig, Rope
from t5x_metrics._src.models.decoding import generation_keys
from t5x_metrics._src.models.hub import GENERATION, Description

# By our field: Hugging Face's key, and transformers' default for it.
_Keys = dict[str, tuple[str, Any]]
_GPT2: _Keys = {
    "vocab_size": ("vocab_size", 50257),
    "emb_dim": ("n_embd", 768),
    "num_layers": ("n_layer", 12),
    "num_heads": ("n_head", 12),
    "mlp_dim": ("n_inner", None),
    "max_length": ("n_positions", 1024),
    "activation": ("activation_function", "gelu_new"),
    "epsilon": ("layer_norm_epsilon", 1e-5),
    "logits_via_embedding": ("tie_word_embeddings", True),
    "scale_by_depth": ("scale_attn_by_inverse_layer_idx", False),
    "embedding_dropout": ("embd_pdrop", 0.1),
    "attention_dropout": ("attn_pdrop", 0.1),
    "residual_dropout": ("resid_pdrop", 0.1),
    "initializer_range": ("initializer_range", 0.02),
    "eos_ids": ("eos_token_id", 50256),
    "bos_id": ("bos_token_id", 50256),
    "pad_id": ("pad_token_id", None),
}
_QWEN2: _Keys = {
    "vocab_size": ("vocab_size", 151936),
    "emb_dim": ("hidden_size", 4096),
    "num_layers": ("num_hidden_layers", 32),
    "num_heads": ("num_attention_heads", 32),
    "num_kv_heads": ("num_key_value_heads", 32),
    "head_dim": ("head_dim", None),
    "mlp_dim": ("intermediate_size", 22016),
    "max_length": ("max_position_embeddings", 32768),
    "activation": ("hidden_act", "silu"),
    "epsilon": ("rms_norm_eps", 1e-6),
    "logits_via_embedding": ("tie_word_embeddings", False),
    "attention_dropout": ("attention_dropout", 0.0),
    "initializer_range": ("initializer_range", 0.02),
    "eos_ids": ("eos_token_id", None),
    "bos_id": ("bos_token_id", None),
    "pad_id": ("pad_token_id", None),
}
_QWEN3: _Keys = _QWEN2 | {
    "head_dim": ("head_dim", 128),
    "attention_bias": ("attention_bias", False),
}
_LLAMA: _Keys = _QWEN2 | {
    "vocab_size": ("vocab_size", 32000),
    "num_kv_heads": ("num_key_value_heads", None),
    "mlp_dim": ("intermediate_size", 11008),
    "max_length": ("max_position_embeddings", 2048),
    "attention_bias": ("attention_bias", False),
    "mlp_bias": ("mlp_bias", False),
    "eos_ids": ("eos_token_id", 2),
    "bos_id": ("bos_token_id", 1),
}
_GEMMA3: _Keys = _QWEN3 | {
    "vocab_size": ("vocab_size", 262208),
    "emb_dim": ("hidden_size", 2304),
    "num_layers": ("num_hidden_layers", 26),
    "num_heads": ("num_attention_heads", 8),
    "num_kv_heads": ("num_key_value_heads", 4),
    "head_dim": ("head_dim", 256),
    "mlp_dim": ("intermediate_size", 9216),
    "max_length": ("max_position_embeddings", 131072),
    "activation": ("hidden_activation", "gelu_pytorch_tanh"),
    "logits_via_embedding": ("tie_word_embeddings", True),
    "attention_divisor": ("query_pre_attn_scalar", 256),
    "logit_cap": ("final_logit_softcapping", None),
    "eos_ids": ("eos_token_id", 1),
    "bos_id": ("bos_token_id", 2),
    "pad_id": ("pad_token_id", 0),
}
_FAMILIES = {  # transformers' class, and the keys.
    "gpt2": ("GPT2LMHeadModel", _GPT2),
    "llama": ("LlamaForCausalLM", _LLAMA),
    "qwen2": ("Qwen2ForCausalLM", _QWEN2),
    "qwen3": ("Qwen3ForCausalLM", _QWEN3),
    "gemma3_text": ("Gemma3ForCausalLM", _GEMMA3),
}
_GPT2_ALIASES = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}
_FIXED: dict[str, Any] = {  # Any other value is refused.
    "add_cross_attention": False,
    "attention_chunk_size": None,
    "attn_logit_softcapping": None,
    "is_causal": True,
    "is_encoder_decoder": False,
    "partial_rotary_factor": 1,
    "per_layer_config": {},
    "quantization_config": None,
    "rope_interleaved": False,
    "use_bidirectional_attention": False,
}
_WITHOUT_WINDOWS = ("gpt2", "llama")
_FULL, _SLIDING = "full_attention", "sliding_attention"


def read_config(description: Description) -> DecoderConfig:
    family = description["model_type"]
    _, keys = _FAMILIES[family]
    for key, value in _FIXED.items():
        if description.get(key) not in (None, value):
            raise _refusal(description, key)
    if family == "gpt2":
        aliased = [alias for alias in _GPT2_ALIASES if alias in description]
        description = dict(description) | {_GPT2_ALIASES[key]: description[key] for key in aliased}

    fields = {field: description.get(key, default) for field, (key, default) in keys.items()}
    if fields["activation"] not in OURS_BY_THEIRS:
        raise _refusal(description, keys["activation"][0])
    for field in ("emb_dim", "num_heads", "num_layers"):  # The others are computed from these.
        require_count(keys[field][0], fields[field])
    generation = description.get(GENERATION, {})
    eos_ids = _as_list(fields["eos_ids"]) + _as_list(generation.get("eos_token_id"))
    fields |= {
        "activation": OURS_BY_THEIRS[fields["activation"]],
        "num_kv_heads": fields.get("num_kv_heads") or fields["num_heads"],
        "head_dim": fields.get("head_dim") or fields["emb_dim"] // fields["num_heads"],
        "mlp_dim": fields["mlp_dim"] or 4 * fields["emb_dim"],
        "attention_dropout": fields["attention_dropout"] or 0.0,
        "eos_ids": tuple(dict.fromkeys(eos_ids)),
    }
    fields |= _read_windows(description, fields["num_layers"])
    if family != "gpt2":
        fields |= _read_ropes(description, fields["max_length"])
    elif not description.get("scale_attn_weights", True):
        fields["attention_divisor"] = 1
    return DecoderConfig(family, **fields, generation=generation_keys(description))


def write_config(config: DecoderConfig) -> dict[str, Any]:
    """Raises for a config, made by hand, that the family's keys cannot express."""
    architecture, keys = _FAMILIES[config.family]
    fields = {field: getattr(config, field) for field in keys}
    _, usual = keys["activation"]  # Two of their names may be one of ours.
    is_usual = OURS_BY_THEIRS[usual] == config.activation
    fields["activation"] = usual if is_usual else their_name(config.activation)
    fields["eos_ids"] = one_or_list(config.eos_ids)
    description: dict[str, Any] = {"architectures": [architecture], "model_type": config.family}
    description |= {key: fields[field] for field, (key, _) in keys.items()}
    if config.is_gpt2:
        description["scale_attn_weights"] = config.attention_divisor != 1
    else:  # In the older form, which every version of transformers reads.
        description["rope_theta"] = config.rope.rope_theta
        is_scaled = config.rope.rope_type != "default"
        description["rope_scaling"] = config.rope.write() if is_scaled else None
    if config.family not in _WITHOUT_WINDOWS:
        description["layer_types"] = [
            _SLIDING if layer in config.sliding_layers else _FULL
            for layer in range(config.num_layers)
        ]
        description["use_sliding_window"] = config.sliding_window is not None
        description["sliding_window"] = config.sliding_window
    if config.is_gemma:
        sliding_rope = config.sliding_rope or config.rope
        description["query_pre_attn_scalar"] = config.attention_divisor or config.head_dim
        description["rope_local_base_freq"] = sliding_rope.rope_theta
        if sliding_rope.rope_type != "default":  # Only the newer form can say so.
            del description["rope_scaling"]
            ropes = {_FULL: config.rope.write(), _SLIDING: sliding_rope.write()}
            description["rope_parameters"] = ropes
    _require_all_written(
        dataclasses.replace(config, lora=None, generation=None), read_config(description)
    )
    return description


def _require_all_written(config: DecoderConfig, written: DecoderConfig) -> None:
    for field in dataclasses.fields(DecoderConfig):
        value = getattr(config, field.name)
        if value is not None and value != getattr(written, field.name):
            raise ValueError(
                f"The config.json of a {config.family} cannot say that `{field.name}` is "
                f"{value!r}, so the model could not be loaded again. Change it, or the `family`."
            )


def _read_windows(description: Description, num_layers: int) -> dict[str, Any]:
    family, window = description["model_type"], description.get("sliding_window", 4096)
    if family == "gemma3_text":
        period = description.get("sliding_window_pattern", 6)
        usual = [_SLIDING if (layer + 1) % period else _FULL for layer in range(num_layers)]
    elif family not in _WITHOUT_WINDOWS and description.get("use_sliding_window") and window:
        first = description.get("max_window_layers", 28)
        usual = [_SLIDING if layer >= first else _FULL for layer in range(num_layers)]
    elif family in _WITHOUT_WINDOWS and description.get("sliding_window"):
        raise _refusal(description, "sliding_window")
    else:
        window, usual = None, [_FULL] * num_layers
    types = description.get("layer_types") or usual
    if len(types) != num_layers or not set(types) <= ({_FULL, _SLIDING} if window else {_FULL}):
        raise _refusal(description, "layer_types" if types is not usual else "sliding_window")
    sliding = tuple(layer for layer, kind in enumerate(types) if kind == _SLIDING)
    return {"sliding_layers": sliding, "sliding_window": window}


def _read_ropes(description: Description, max_length: int) -> dict[str, Rope]:
    """transformers 5 writes `rope_parameters`, and earlier ones `rope_theta` and `rope_scaling`."""
    parameters = description.get("rope_parameters") or {}
    scaling = description.get("rope_scaling") or {}
    context_key = "original_max_position_embeddings"

    def read(keys: dict[str, Any], theta_key: str, usual_theta: float) -> Rope:
        defaults = {"rope_theta": description.get(theta_key, usual_theta), context_key: max_length}
        return Rope.read(defaults | keys)

    if description["model_type"] == "gemma3_text":
        if set(parameters) - {_FULL, _SLIDING}:
            raise _refusal(description, "rope_parameters")
        return {
            "rope": read((parameters.get(_FULL) or {}) | scaling, "rope_theta", 1e6),
            "sliding_rope": read(parameters.get(_SLIDING) or {}, "rope_local_base_freq", 1e4),
        }
    keys = dict(scaling or parameters)
    if _FULL in keys or _SLIDING in keys:
        raise _refusal(description, "rope_scaling" if scaling else "rope_parameters")
    if context_key in description:
        keys[context_key] = description[context_key]
    return {"rope": read(keys, "rope_theta", 1e4)}


def one_or_list(ids: Sequence[int]) -> int | list[int] | None:
    """As `eos_token_id` is written."""
    if len(ids) > 1:
        return list(ids)
    return ids[0] if ids else None


def _as_list(ids: int | list[int] | None) -> list[int]:
    return [ids] if isinstance(ids, int) else list(ids or ())


def _refusal(description: Description, key: str) -> ValueError:
    return ValueError(
        f"The checkpoint's config.json sets `{key}` to {description[key]!r}, which this "
        f"{description['model_type']} would not obey. Bind MODEL to a model of your own."
    )
