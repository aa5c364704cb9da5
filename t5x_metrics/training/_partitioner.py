"""Lays parameters, optimiser state and batches out on a data-by-model mesh."""

import contextlib
import functools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import flax.linen as nn
import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec

from t5x_metrics._support.arguments import require_count
from t5x_metrics.metrics._trees import key_name
from t5x_metrics.training._batches import batch_size
from t5x_metrics.training._model import Batch, PyTree

_logger = logging.getLogger(__name__)
_MESH_AXES = ("data", "model")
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
    divide, is replicated.

    Args:
      num_partitions: the size of the `model` axis. All other devices form `data`.
      logical_axis_rules: `(logical name, mesh axis or None)` pairs, earlier ones first. By
        default `vocab`, `mlp`, `heads` and `joined_kv` go on `model`.
      shard_params_over_data: also split each parameter, and its optimiser state, over `data`.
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
        devices: Sequence[Any] | None = None,
    ) -> None:
        devices = jax.devices() if devices is None else devices
        require_count("num_partitions", num_partitions)
        if len(devices) % num_partitions:
            raise ValueError(
                f"{num_partitions} partitions do not divide the {len(devices)} device(s). "
                f"Set `num_partitions` (NUM_PARTITIONS) to a divisor of {len(devices)}."
            )
        rules = _STANDARD_RULES if logical_axis_rules is None else logical_axis_rules
        for name, axis in rules:
            if axis not in (*_MESH_AXES, None):
                raise ValueError(f"The rule for {name!r} names {axis!r}; use 'data' or 'model'.")
        self._rules: Any = (*map(tuple, rules), *((axis, axis) for axis in _MESH_AXES))
        self._shard_params_over_data = shard_params_over_data
        shape = (len(devices) // num_partitions, num_partitions)
        self.mesh = jax.make_mesh(shape, _MESH_AXES, (AxisType.Auto,) * 2, devices=devices)
        self._replicated = NamedSharding(self.mesh, PartitionSpec())
        self._batch_sharding = NamedSharding(self.mesh, PartitionSpec("data"))

    @functools.cached_property
    def data_shard(self) -> tuple[int, int]:
        """`(index, count)`: the shard of the data that this process reads.

        Processes that hold parts of the same model replicas read the same shard.
        """
        rows: dict[int, set[int]] = {}
        for (row, _), device in np.ndenumerate(self.mesh.devices):
            rows.setdefault(device.process_index, set()).add(row)
        shards = sorted({tuple(sorted(held)) for held in rows.values()})
        if len(set(map(len, shards))) != 1 or sum(map(len, shards)) != self.mesh.shape["data"]:
            raise ValueError(
                f"{self.mesh.shape['model']} partitions split the processes unevenly. Use a "
                f"divisor or a multiple of the {jax.local_device_count()} devices in a process."
            )
        return shards.index(tuple(sorted(rows[jax.process_index()]))), len(shards)

    def _check_batch_size(self, size: int, num_microbatches: int = 1) -> None:
        """Raises unless a global batch splits evenly into microbatches over the `data` axis."""
        ways = self.mesh.shape["data"]
        if size == 0 or size % (ways * num_microbatches):
            raise ValueError(
                f"A batch of {size} does not split into {num_microbatches} microbatch(es) over "
                f"{ways} data-parallel device(s). Make the batch size a multiple of "
                f"{ways * num_microbatches}, or change the microbatch or partition count."
            )

    def _shard_batch(self, batch: Batch, num_microbatches: int = 1) -> Batch:
        """Builds the global batch from this process's NumPy shard of it."""
        size = batch_size(batch) * self.data_shard[1]
        self._check_batch_size(size, num_microbatches)
        return jax.tree.map(
            lambda x: jax.make_array_from_process_local_data(
                self._batch_sharding, x, (size, *x.shape[1:])
            ),
            batch,
        )

    @contextlib.contextmanager
    def _tracing(self) -> Iterator[None]:
        """Makes the mesh and the rules known to a model's own sharding constraints."""
        with jax.set_mesh(self.mesh), nn.logical_axis_rules(self._rules):
            yield

    def _shardings(self, arrays: PyTree, axes: Mapping[str, Sequence[Any]]) -> PyTree:
        """Returns a sharding for each array, given logical axis names by key path."""

        def sharding(path: tuple[Any, ...], array: Any) -> NamedSharding:
            key = key_name(path)
            names = tuple(axes.get(key, (None,) * array.ndim))
            if len(names) != array.ndim:
                raise ValueError(f"{key} has shape {array.shape}, but the logical axes {names}.")
            return NamedSharding(self.mesh, self._spec(array.shape, names))

        shardings = jax.tree.map_with_path(sharding, arrays)
        split = any("model" in s.spec for s in jax.tree.leaves(shardings))
        if self.mesh.shape["model"] > 1 and not split:
            _logger.warning(
                "No parameter is split over the model axis, so its devices repeat each other's "
                "work. Give the model logical axes, or set `num_partitions` to 1."
            )
        return shardings

    def _spec(self, shape: tuple[int, ...], names: tuple[Any, ...]) -> PartitionSpec:
        chosen: dict[int, str | None] = {}

        def offer(dim: int, axis: str | None) -> None:
            fits = axis is None or (
                axis not in chosen.values() and shape[dim] % self.mesh.shape[axis] == 0
            )
            if fits and dim not in chosen:
                chosen[dim] = axis

        for name, axis in self._rules:
            if name in names:
                offer(names.index(name), axis)
        if self._shard_params_over_data:
            chosen = {d: axis for d, axis in chosen.items() if axis and self.mesh.shape[axis] > 1}
            for dim in sorted(range(len(shape)), key=lambda dim: -shape[dim]):
                offer(dim, "data")
        return PartitionSpec(*(chosen.get(dim) for dim in range(len(shape))))


def put(array: Any, sharding: jax.sharding.Sharding) -> jax.Array:
    """Places an array that every process holds whole, with no traffic between processes."""
    host = np.asarray(array)
    return jax.make_array_from_callback(host.shape, sharding, lambda index: np.array(host[index]))
