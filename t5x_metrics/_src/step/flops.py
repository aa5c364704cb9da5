"""Counts a model's useful arithmetic, and knows what common accelerators can do."""

import math
from typing import Any

from jax.extend import core

# The makers' dense bfloat16 FLOP/s, by the start of `device_kind`; the first match counts.
_PEAK_FLOPS = {
    "NVIDIA A100": 312e12,
    "NVIDIA H100 80GB HBM3": 989e12,
    "NVIDIA H100 PCIe": 756e12,
    "NVIDIA H200 NVL": 835e12,
    "NVIDIA H200": 989e12,
    "TPU v4": 275e12,
    "TPU v5 lite": 197e12,
    "TPU v5": 459e12,
    "TPU v6 lite": 918e12,
}


def known_peak_flops(device: Any) -> float | None:
    return next((v for k, v in _PEAK_FLOPS.items() if device.device_kind.startswith(k)), None)


def count_flops(jaxpr: Any) -> float:
    """Two for each multiply-add of a matrix product or convolution. A `while` body counts once."""
    total = 0.0
    for equation in jaxpr.eqns:
        name, params = equation.primitive.name, equation.params
        if name == "dot_general":
            (contracted, _), _ = params["dimension_numbers"]
            terms = math.prod(equation.invars[0].aval.shape[axis] for axis in contracted)
            total += 2 * terms * equation.outvars[0].aval.size
        elif name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            terms = kernel.size // kernel.shape[params["dimension_numbers"].rhs_spec[0]]
            total += 2 * terms * equation.outvars[0].aval.size
        else:
            # The largest, because only one branch of a `cond` runs.
            inner = max(map(count_flops, core.jaxprs_in_params(params)), default=0)
            repeats = params["length"] if name == "scan" else 1
            if name == "shard_map":  # Its body sees one device's part.
                repeats = params["mesh"].size
            total += repeats * inner
    return total
