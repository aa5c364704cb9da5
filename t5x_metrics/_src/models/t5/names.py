"""The names of T5's parameters, ours and Hugging Face's."""

from collections.abc import Iterator

from t5x_metrics._src.models.lora import HEAD, Matrix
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
