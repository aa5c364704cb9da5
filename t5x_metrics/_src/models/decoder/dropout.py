"""Dropout with explicit keys, which are `None` outside training."""

from typing import Any

import jax
import jax.numpy as jnp


def fold(rng: jax.Array | None, number: Any) -> jax.Array | None:
    return None if rng is None else jax.random.fold_in(rng, number)


def dropout(x: jax.Array, rate: float, rng: jax.Array | None) -> jax.Array:
    if not rate or rng is None:
        return x
    return jnp.where(jax.random.bernoulli(rng, 1 - rate, x.shape), x / (1 - rate), 0)
