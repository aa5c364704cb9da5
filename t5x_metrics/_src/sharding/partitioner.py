"""Lays parameters, optimiser state and batches out on a data-by-model mesh."""

from collections.abc import Sequence
from typing import Any

import jax

from t5x_metrics._src.base.arguments import require_count
from t5x_metrics._src.sharding.mesh import AXES, make_mesh
from t5x_metrics._src.sharding.placement import Placement

_STANDARD_RULES = (
    ("batch", "data"),
    ("vocab", "model"),
    ("mlp", "model"),
    ("heads", "model"),
    ("joined_kv", "model"),
)


class Partitioner:
    """A mesh with the axes `data` and `model`, and rules that map logical axes onto it.

    Batches are split over `data`. An axis with no rule, or whose size the mesh axis does not
    divide, is replicated. `model` stays inside a GPU host or a TPU slice if it fits there.

    Args:
      num_partitions: the size of the `model` axis. All other devices form `data`.
      logical_axis_rules: `(logical name, mesh axis or None)` pairs, earlier ones first. By
        default `vocab`, `mlp`, `heads` and `joined_kv` go on `model`.
      shard_params_over_data: also split each parameter, and its optimiser state, over `data`.
      float32_products: multiply float32 matrices in float32. By default GPUs use TF32, and TPUs
        bfloat16, which are faster.
      devices: by default those of all processes.

    >>> dict(Partitioner(devices=jax.devices()[:1]).mesh.shape)
    {'data': 1, 'model': 1}
    """

    def __init__(
        self,
        num_partitions: int = 1,
        *,
        logical_axis_rules: Sequence[tuple[str, str | None]] | None = None,
        shard_params_over_data: bool = False,
        float32_products: bool = False,
        devices: Sequence[Any] | None = None,
    ) -> None:
        devices = jax.devices() if devices is None else devices
        require_count("num_partitions", num_partitions)
        if float32_products not in (True, False):
            raise ValueError(
                f"`float32_products` (FLOAT32_PRODUCTS) is True or False, not {float32_products!r}."
            )
        if len(devices) % num_partitions:
            raise ValueError(
                f"{num_partitions} partitions do not divide the {len(devices)} device(s). "
                f"Set `num_partitions` (NUM_PARTITIONS) to a divisor of {len(devices)}."
            )
        rules = _STANDARD_RULES if logical_axis_rules is None else logical_axis_rules
        for name, axis in rules:
            if axis not in (*AXES, None):
                raise ValueError(f"The rule for {name!r} names {axis!r}; use 'data' or 'model'.")
        self.float32_products = float32_products
        self.mesh = make_mesh(devices, num_partitions)
        pairs = [(name, axis) for name, axis in rules]
        self.placement = Placement(self.mesh, pairs, shard_params_over_data, float32_products)

    @property
    def data_shard(self) -> tuple[int, int]:
        """`(index, count)`: the shard of the data that this process reads.

        Processes that hold parts of the same model replicas read the same shard.
        """
        return self.placement.data_shard
