"""Checks the state that a checkpointer gives back to an Accumulator."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

STATE_VERSION = 1


def check_state(state: Mapping[str, Any], expected: Mapping[str, jax.ShapeDtypeStruct]) -> None:
    """Raises unless `state` has the names, shapes and kinds of number that are `expected`."""
    version = state.get("version", STATE_VERSION)
    if not isinstance(version, jax.core.Tracer) and np.any(np.asarray(version) != STATE_VERSION):
        raise ValueError(
            f"`state` has format version {version}, and this release reads {STATE_VERSION}. "
            "Upgrade t5x_metrics."
        )
    remedy = "Create the Accumulator from the metrics that were saved, stacked alike."
    missing, unknown = sorted(set(expected) - set(state)), sorted(set(state) - set(expected))
    if missing or unknown:
        raise ValueError(
            f"`state` is of other metrics: it lacks {missing}, and has {unknown} too. {remedy}"
        )
    for name, wanted in expected.items():
        array = state[name] if hasattr(state[name], "dtype") else np.asarray(state[name])
        is_float = jnp.issubdtype(array.dtype, jnp.inexact)
        if array.shape != wanted.shape or is_float != jnp.issubdtype(wanted.dtype, jnp.inexact):
            raise ValueError(
                f"`state[{name!r}]` is {array.dtype} of shape {array.shape}, not {wanted.dtype} "
                f"of shape {wanted.shape}. {remedy}"
            )
