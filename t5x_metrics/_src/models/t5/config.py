"""The shape of a T5 network, and its form in a Hugging Face `config.json`."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Self

import jax

from t5x_metrics._src.base.arguments import require_count

ACTIVATIONS: dict[str, Any] = {
    "relu": jax.nn.relu,
    "gelu": jax.nn.gelu,
    "exact_gelu": functools.partial(jax.nn.gelu, approximate=False),
    "silu": jax.nn.silu,
    "linear": lambda x: x,
}
_FEED_FORWARD_NAMES = {
    "relu": ("relu",),
    "gelu": ("exact_gelu",),
    "gated-relu": ("relu", "linear"),
    "gated-gelu": ("gelu", "linear"),
    "gated-silu": ("silu", "linear"),
}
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


@dataclasses.dataclass(frozen=True)
class T5Config:
    """Sizes under T5X's names. The defaults are T5 1.1 small.

    T5 1.0 has `mlp_activations=("relu",)` and `logits_via_embedding=True`.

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

    def __post_init__(self) -> None:
        for field, _, _ in _SIZES:
            require_count(field, getattr(self, field))
        object.__setattr__(self, "mlp_activations", tuple(self.mlp_activations))
        if self.mlp_activations not in _FEED_FORWARD_NAMES.values():
            known = list(_FEED_FORWARD_NAMES.values())
            raise ValueError(f"`mlp_activations` is {self.mlp_activations}; use one of {known}.")

    @classmethod
    def _from_json(cls, config: Mapping[str, Any]) -> Self:
        if config.get("model_type") not in ("t5", "mt5"):
            raise ValueError(
                f"The checkpoint holds a {config.get('model_type')!r} model, and only T5 loads by "
                "itself. For another kind, bind MODEL to a model of your own."
            )
        feed_forward = config.get("feed_forward_proj", "relu")
        if feed_forward not in _FEED_FORWARD_NAMES:
            raise ValueError(f"T5 with `feed_forward_proj` {feed_forward!r} is not supported.")
        sizes: dict[str, Any] = {field: config.get(key, default) for field, key, default in _SIZES}
        sizes["num_decoder_layers"] = sizes["num_decoder_layers"] or sizes["num_encoder_layers"]
        # transformers 5 writes `tie_word_embeddings: true` for every T5, and the truth here.
        tied = config.get("scale_decoder_outputs", config.get("tie_word_embeddings", True))
        return cls(
            **sizes,
            mlp_activations=_FEED_FORWARD_NAMES[feed_forward],
            logits_via_embedding=tied and config["model_type"] != "mt5",  # mT5 never scales.
            epsilon=config.get("layer_norm_epsilon", 1e-6),
        )

    def _to_json(self) -> dict[str, Any]:
        names = {activations: name for name, activations in _FEED_FORWARD_NAMES.items()}
        return {
            "model_type": "t5",
            **{key: getattr(self, field) for field, key, _ in _SIZES},
            "feed_forward_proj": names[self.mlp_activations],
            "tie_word_embeddings": self.logits_via_embedding,
            "layer_norm_epsilon": self.epsilon,
        }
