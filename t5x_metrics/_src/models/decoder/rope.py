"""Rotary position embeddings."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

_KEYS_BY_TYPE = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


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
