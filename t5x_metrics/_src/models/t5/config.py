"""The shape of a T5 network."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from t5x_metrics._src.base.arguments import require_count
from t5x_metrics._src.models.blocks import ACTIVATIONS
from t5x_metrics._src.models.lora import Lora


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
