"""The shape of a T5 network, and the names of its parameters, ours and Hugging Face's."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from t5x_metrics._src.base.arguments import require_count
from t5x_metrics._src.models.blocks import ACTIVATIONS
from t5x_metrics._src.models.lora import HEAD, Lora, Matrix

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


@dataclasses.dataclass(frozen=True)
class T5Config:
    """Sizes under T5X's names. The defaults are T5 1.1 small.

    T5 1.0 has `mlp_activations=("relu",)` and `logits_via_embedding=True`. `lora` is set by
    `T5Model`'s arguments, and by `load_config` of a LoRA run. `generation` has the keys of a
    `generation_config.json` that change a prediction, and `other_eos_ids` the ids that end one
    there, beside the vocabulary's EOS.

    >>> T5Config(num_encoder_layers=2).mlp_activations
    ('gelu', 'linear')
    """

    vocab_size: int = 32128
    emb_dim: int = 512
    num_heads: int = 6
    head_dim: int = 64
    mlp_dim: int = 1024
    num_encoder_layers: int = 8
    num_decoder_layers: int = 8
    mlp_activations: tuple[str, ...] = ("gelu", "linear")
    logits_via_embedding: bool = False
    num_buckets: int = 32
    max_distance: int = 128
    epsilon: float = 1e-6
    lora: Lora | None = None
    generation: Mapping[str, Any] | None = dataclasses.field(default=None, compare=False)
    other_eos_ids: tuple[int, ...] = dataclasses.field(default=(), compare=False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(T5Config):
            if field.type is int:
                require_count(field.name, getattr(self, field.name))
        object.__setattr__(self, "mlp_activations", tuple(self.mlp_activations))
        first, rest = self.mlp_activations[:1], self.mlp_activations[1:]
        if not first or first[0] not in ACTIVATIONS or rest not in ((), ("linear",)):
            raise ValueError(
                f"`mlp_activations` is {self.mlp_activations}; use one of {list(ACTIVATIONS)}, "
                "followed by 'linear' for a gated layer."
            )


def tensor_names(config: T5Config) -> Iterator[tuple[str, list[str]]]:
    """Each parameter, with the modules whose `weight` it may be, the usual one first."""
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


def matrices(config: T5Config) -> list[Matrix]:
    found = [
        Matrix(ours.removesuffix("/kernel"), (theirs[0],))
        for ours, theirs in tensor_names(config)
        if ours.endswith("/kernel")
    ]
    if config.logits_via_embedding:
        embedding = "token_embedder/embedding"
        found.append(Matrix("decoder/logits_dense", (HEAD,), embedding, config.emb_dim**-0.5))
    return found
