"""The one product of activations and a weight matrix."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from t5x_metrics._src.models.lora import Lora, adapted
from t5x_metrics._src.models.products import as_rows, times_transposed


def dense(
    params: Mapping[str, jax.Array], x: jax.Array, result_type: Any = None, lora: Lora | None = None
) -> jax.Array:
    """Returns `x @ kernel`, plus any adapter's part and any `bias`, in the dtype of `x`."""
    rows = as_rows(x)
    y = adapted(_product(params, rows, result_type), rows, params, lora)
    if "bias" in params:
        y += params["bias"].astype(y.dtype)[None]
    return y.reshape(*x.shape[:-1], -1)


def _product(params: Mapping[str, jax.Array], rows: jax.Array, result_type: Any) -> jax.Array:
    if "transposed" in params:  # The kernel, transposed and cast ahead of decoding.
        return times_transposed(rows, params["transposed"], result_type)
    return jnp.dot(rows, params["kernel"].astype(rows.dtype), preferred_element_type=result_type)
