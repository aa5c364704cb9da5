"""Checks on the settings that every family's network has."""

from typing import Any

import jax.numpy as jnp


def activation_dtype(dtype: Any) -> Any:
    if dtype not in ("float32", "bfloat16", jnp.float32, jnp.bfloat16):
        raise ValueError(f"`dtype` must be 'float32' or 'bfloat16', not {dtype!r}.")
    return jnp.dtype(dtype)


def require_remat(remat: Any) -> None:
    if remat not in (True, False):
        raise ValueError(f"`remat` (REMAT) is True or False, not {remat!r}.")
