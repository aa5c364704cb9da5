"""Arranges devices into a data-by-model mesh.

A slice is a group of devices with fast links between them: a GPU host, or a TPU slice.
"""

import logging
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import AxisType, Mesh

_logger = logging.getLogger(__name__)
AXES = ("data", "model")
_AXIS_TYPES = (AxisType.Auto, AxisType.Auto)


def make_mesh(devices: Sequence[Any], num_partitions: int) -> Mesh:
    """Keeps each row, whose devices talk at every layer, inside a slice if it fits there."""
    by_slice: dict[int, list[Any]] = {}
    for device in devices:
        by_slice.setdefault(getattr(device, "slice_index", 0), []).append(device)
    slices = [by_slice[index] for index in sorted(by_slice)]
    sizes = sorted({len(members) for members in slices})
    if any(size % num_partitions for size in sizes):
        _logger.warning(
            "The model's %d partitions span hosts or slices of %s device(s), whose links are "
            "slower. If the model fits, set `num_partitions` (NUM_PARTITIONS) to a divisor of %d.",
            num_partitions,
            " or ".join(map(str, sizes)),
            math.gcd(*sizes),
        )
    ordered = np.concatenate([_in_mesh_order(members, num_partitions) for members in slices])
    return Mesh(ordered.reshape(-1, num_partitions), AXES, axis_types=_AXIS_TYPES)


def _in_mesh_order(one_slice: Sequence[Any], num_partitions: int) -> np.ndarray:
    """JAX knows the links inside a slice, and refuses more than one."""
    width = math.gcd(len(one_slice), num_partitions)
    shape = (len(one_slice) // width, width)
    return jax.make_mesh(shape, AXES, _AXIS_TYPES, devices=one_slice).devices.ravel()
