"""The shape of a decoder-only network, and how it rotates positions."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from t5x_metrics._src.base.arguments import require_count, require_number
from t5x_metrics._src.models.blocks import ACTIVATIONS
from t5x_metrics._src.models.lora import Lora

_KEYS_BY_TYPE = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
FAMILY_NAMES = ("gpt2", "llama", "qwen2", "qwen3", "gemma3_text")


@dataclasses.dataclass(frozen=True)
class Rope:
    """The fields are the keys of `rope_parameters` in a `config.json`."""

    rope_theta: float = 10_000.0
    rope_type: str = "default"
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_max_position_embeddings: int = 8192

    @classmethod
    def read(cls, keys: Mapping[str, Any]) -> Self:
        rope_type = keys.get("rope_type", keys.get("type", "default"))
        if rope_type not in _KEYS_BY_TYPE:
            raise ValueError(
                f"The `rope_type` {rope_type!r} (in `rope_scaling` or `rope_parameters`) is not "
                f"supported; only {', '.join(_KEYS_BY_TYPE)} are."
            )
        if keys.get("partial_rotary_factor") not in (None, 1):
            raise ValueError("A `partial_rotary_factor` other than 1 is not supported.")
        needed = ("rope_theta", *_KEYS_BY_TYPE[rope_type])
        if missing := [key for key in needed if keys.get(key) is None]:
            raise ValueError(f"The `rope_type` {rope_type!r} needs `{missing[0]}`. Set it.")
        return cls(rope_type=rope_type, **{key: keys[key] for key in needed})

    def write(self) -> dict[str, Any]:
        keys = ("rope_type", "rope_theta", *_KEYS_BY_TYPE[self.rope_type])
        return {key: getattr(self, key) for key in keys}

    def frequencies(self, head_dim: int) -> np.ndarray:
        """Radians a position, for each pair of a head's features."""
        plain = float(self.rope_theta) ** -(np.arange(0, head_dim, 2) / head_dim)
        unscaled_share: Any = 0.0
        if self.rope_type == "llama3":  # Only waves too long for the first context are stretched.
            turns = self.original_max_position_embeddings * plain / (2 * np.pi)
            band = self.high_freq_factor - self.low_freq_factor
            unscaled_share = np.clip((turns - self.low_freq_factor) / band, 0, 1)
        return (plain * (unscaled_share + (1 - unscaled_share) / self.factor)).astype(np.float32)

    def rotation(self, positions: jax.Array, head_dim: int) -> jax.Array:
        """Returns the cosines and sines of `[B, T]` positions, as `[2, B, T, 1, head_dim / 2]`."""
        angles = positions[:, :, None, None] * self.frequencies(head_dim)[None, None, None]
        return jnp.stack([jnp.cos(angles), jnp.sin(angles)])


def rotate(x: jax.Array, rotation: jax.Array) -> jax.Array:
    """Takes `[B, T, heads, head_dim]`, whose two halves are paired."""
    cos, sin = rotation
    first, second = jnp.split(x, 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class DecoderConfig:
    """A decoder's sizes. `load_config` reads them from a checkpoint.

    Attributes:
      family: the `model_type` of its `config.json`, which decides what a layer is made of.
      max_length: the context, in tokens.
      attention_bias: whether attention's matrices have biases. GPT-2 and Qwen 2 have no choice.
      mlp_bias: the same for the MLP of a Llama.
      attention_divisor: queries are divided by its root; by default it is `head_dim`.
      scale_by_depth: they are also divided by their layer's number, counted from 1.
      rope: a `rope_parameters` dict. GPT-2 learns its positions instead.
      sliding_layers: those, from 0, in which a token sees the last `sliding_window` positions.
      sliding_rope: theirs; by default `rope`.
      logit_cap: logits become `cap * tanh(logits / cap)`.
      eos_ids: all the ids that end a text.
      pad_id: marks nothing in a batch. As in transformers, reading it trains no embedding.
      lora: set by `DecoderModel`'s arguments, and by `load_config` of a LoRA run.
      generation: the keys of its `generation_config.json` that change a prediction.

    >>> DecoderConfig("qwen3", num_layers=2, sliding_layers=[0], sliding_window=64).sliding_layers
    (0,)
    """

    family: str = "llama"
    vocab_size: int = 49152
    emb_dim: int = 576
    num_layers: int = 30
    num_heads: int = 9
    num_kv_heads: int = 3
    head_dim: int = 64
    mlp_dim: int = 1536
    max_length: int = 8192
    activation: str = "silu"
    epsilon: float = 1e-5
    logits_via_embedding: bool = True
    attention_bias: bool = False
    mlp_bias: bool = False
    attention_divisor: float | None = None
    scale_by_depth: bool = False
    rope: Rope = Rope()
    sliding_layers: tuple[int, ...] = ()
    sliding_window: int | None = None
    sliding_rope: Rope | None = None
    logit_cap: float | None = None
    embedding_dropout: float = 0.0
    attention_dropout: float = 0.0
    residual_dropout: float = 0.0
    initializer_range: float = 0.02
    eos_ids: tuple[int, ...] = ()
    bos_id: int | None = None
    pad_id: int | None = None
    lora: Lora | None = None
    generation: Mapping[str, Any] | None = dataclasses.field(default=None, compare=False)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(DecoderConfig):
            value = getattr(self, field.name)
            if field.type is int:
                require_count(field.name, value)
            elif field.name.endswith("_dropout"):
                require_number(field.name, value, below=1)
            elif isinstance(value, list):
                object.__setattr__(self, field.name, tuple(value))
            elif isinstance(value, Mapping) and field.name.endswith("rope"):
                object.__setattr__(self, field.name, Rope.read(value))
        if self.family not in FAMILY_NAMES:
            raise ValueError(f"`family` is {self.family!r}; use one of {list(FAMILY_NAMES)}.")
        if self.activation not in ACTIVATIONS:
            raise ValueError(f"`activation` is {self.activation!r}; use one of {[*ACTIVATIONS]}.")
        if self.num_heads % self.num_kv_heads:
            raise ValueError(
                f"`num_kv_heads` ({self.num_kv_heads}) must divide `num_heads` ({self.num_heads})."
            )
        if self.head_dim % 2 and not self.is_gpt2:
            raise ValueError(f"Rotary positions need an even `head_dim`, not {self.head_dim}.")
        if self.sliding_layers:
            require_count("sliding_window", self.sliding_window)
        if not set(self.sliding_layers) <= set(range(self.num_layers)):
            raise ValueError(f"`sliding_layers` must be from 0 to {self.num_layers - 1}.")

    @property
    def is_gpt2(self) -> bool:
        """It has learned positions, LayerNorm, one matrix for attention's inputs and no gate."""
        return self.family == "gpt2"

    @property
    def is_gemma(self) -> bool:
        """It scales its embeddings, stores a norm's scale less 1, and norms each sublayer twice."""
        return self.family == "gemma3_text"
