"""A language model's loss, in a unit that does not depend on its tokeniser."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar, Self

import jax.numpy as jnp

from t5x_metrics._src.base.trees import Values, as_float
from t5x_metrics._src.metrics.inputs import line_up, weigh
from t5x_metrics._src.metrics.statistics import Average


class BitsPerByte(Average):
    """`total loss / (total bytes * ln 2)`, from per-token losses in nats.

    `num_bytes` lines up with the leading axes of the losses. It holds each token's bytes, each
    example's, or as a scalar the whole batch's. Bytes that several tokens share take the largest
    of those tokens' weights, so they count unless all of the tokens are masked out.

    >>> losses = jnp.log(jnp.array([[4.0, 16.0]]))
    >>> round(float(BitsPerByte.from_model_output(losses, num_bytes=[3]).compute()), 4)
    2.0
    """

    better = "lower"
    _forwarded = ("mask", "weights", "num_bytes")
    _foreign_settings: ClassVar[Mapping[str, str]] = {
        "base": "It takes losses in nats. Multiply others by the log of their base.",
    }

    @classmethod
    def from_model_output(  # type: ignore[override]
        cls,
        values: Values,
        mask: Values | None = None,
        weights: Values | None = None,
        *,
        num_bytes: Values,
        **others: Any,
    ) -> Self:
        weights = cls._weights_meant(values, mask, weights, others)
        losses, kept = weigh(values, mask, weights)
        sizes = as_float(num_bytes)
        line_up("num_bytes", sizes, losses.shape)
        shape = sizes.shape + (1,) * (losses.ndim - sizes.ndim)
        shared = tuple(axis for axis, size in enumerate(shape) if size == 1)
        of_sizes = kept.max(axis=shared, keepdims=True, initial=0)
        sizes = jnp.where(of_sizes != 0, sizes.reshape(shape).astype(kept.dtype), 0)
        return cls(total=(losses * kept).sum() / math.log(2), count=(sizes * of_sizes).sum())
