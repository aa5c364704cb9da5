"""The one product of activations and a weight matrix."""

import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from t5x_metrics._src.models.lora import Lora, adapted
from t5x_metrics._src.models.products import as_rows


def dense(
    params: Mapping[str, jax.Array], x: jax.Array, result_type: Any = None, lora: Lora | None = None
) -> jax.Array:
    """Returns `x @ kernel`, plus any adapter's part and any `bias`, in the dtype of `x`."""
    product = functools.partial(_product, result_type=result_type)
    if params["kernel"].dtype != x.dtype:  # Else the backward pass would keep every cast kernel.
        product = jax.checkpoint(product, prevent_cse=False)
    y = adapted(product(as_rows(x), params["kernel"]), as_rows(x), params, lora)
    if "bias" in params:
        y += params["bias"].astype(y.dtype)[None]
    return y.reshape(*x.shape[:-1], -1)


def _product(rows: jax.Array, kernel: jax.Array, result_type: Any) -> jax.Array:
    return jnp.dot(rows, kernel.astype(rows.dtype), preferred_element_type=result_type)
