"""Maps between Hugging Face's T5 tensors and our parameters."""

from collections.abc import Iterator, Mapping
from typing import Any

import flax.traverse_util
import numpy as np

from t5x_metrics._src.models.t5.config import T5Config

_PROJECTIONS = {"query": "q", "key": "k", "value": "v", "out": "o"}
# Each block's sublayers, in order: (our norm, our layer, their layer).
_SUBLAYERS = {
    "encoder": [
        ("pre_attention_layer_norm", "attention", "SelfAttention"),
        ("pre_mlp_layer_norm", "mlp", "DenseReluDense"),
    ],
    "decoder": [
        ("pre_self_attention_layer_norm", "self_attention", "SelfAttention"),
        ("pre_cross_attention_layer_norm", "encoder_decoder_attention", "EncDecAttention"),
        ("pre_mlp_layer_norm", "mlp", "DenseReluDense"),
    ],
}


def params_from_tensors(tensors: Mapping[str, np.ndarray], config: T5Config) -> dict[str, Any]:
    """Leaves out tensors that T5 never uses, such as t5-small's cross-attention bias."""
    head, shared = tensors.get("lm_head.weight"), tensors.get("shared.weight")
    has_own_head = head is not None and shared is not None and not np.array_equal(head, shared)
    if config.logits_via_embedding and has_own_head:
        raise ValueError(
            "The checkpoint has an output head of its own, but its config.json ties it to the "
            "embedding. Set `tie_word_embeddings` there to false."
        )
    params = {}
    for ours, candidates in _names(config):
        name = next((f"{c}.weight" for c in candidates if f"{c}.weight" in tensors), None)
        if name is None:
            raise ValueError(
                f"The checkpoint has no tensor {candidates[0]}.weight, which its config.json "
                "calls for. It must be a whole T5ForConditionalGeneration."
            )
        params[ours] = _turn(ours, tensors[name])
    return flax.traverse_util.unflatten_dict(params, sep="/")


def tensors_from_params(params: Mapping[str, Any], config: T5Config) -> dict[str, np.ndarray]:
    flat = flax.traverse_util.flatten_dict(dict(params), sep="/")
    names = {ours: candidates[0] for ours, candidates in _names(config)}
    if odd := sorted(set(flat) ^ set(names)):
        raise ValueError(f"The checkpoint is no plain T5: it has or lacks the parameter {odd[0]}.")
    return {
        f"{theirs}.weight": np.ascontiguousarray(_turn(ours, flat[ours]))
        for ours, theirs in names.items()
    }


def _turn(ours: str, array: np.ndarray) -> np.ndarray:
    """PyTorch keeps a matrix as [out, in], and position biases as [buckets, heads]."""
    return array if ours == "token_embedder/embedding" else array.T


def _names(config: T5Config) -> Iterator[tuple[str, list[str]]]:
    yield "token_embedder/embedding", ["shared", "encoder.embed_tokens", "decoder.embed_tokens"]
    if not config.logits_via_embedding:
        # transformers drops the head from its file if it shares the embedding's storage.
        yield "decoder/logits_dense/kernel", ["lm_head", "shared"]
    mlp = ["wi", "wo"] if len(config.mlp_activations) == 1 else ["wi_0", "wi_1", "wo"]
    depths = {"encoder": config.num_encoder_layers, "decoder": config.num_decoder_layers}
    for side, depth in depths.items():
        bias = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias"
        yield f"{side}/relpos_bias/rel_embedding", [bias]
        yield f"{side}/{side}_norm/scale", [f"{side}.final_layer_norm"]
        for block in range(depth):
            for index, (norm, layer, their_layer) in enumerate(_SUBLAYERS[side]):
                ours, theirs = f"{side}/layers_{block}", f"{side}.block.{block}.layer.{index}"
                yield f"{ours}/{norm}/scale", [f"{theirs}.layer_norm"]
                matrices = {name: name for name in mlp} if layer == "mlp" else _PROJECTIONS
                for matrix, their_matrix in matrices.items():
                    yield (
                        f"{ours}/{layer}/{matrix}/kernel",
                        [f"{theirs}.{their_layer}.{their_matrix}"],
                    )
