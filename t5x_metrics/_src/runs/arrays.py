"""A checkpoint's arrays, stored by Orbax. Orbax is slow to import, so import this when needed."""

import itertools
import json
from collections.abc import Mapping
from typing import Any

import flax.traverse_util
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from t5x_metrics._src.base.files import is_local
from t5x_metrics._src.base.trees import PyTree, by_name
from t5x_metrics._src.runs.layout import STATE

_barriers = itertools.count()  # A barrier's name serves once in the life of a process.
_BARRIER_MILLISECONDS = 1_200_000


class ArrayStore:
    """Saves sharded pytrees. Every process calls each method."""

    def __init__(self, directory: epath.Path) -> None:
        # With its usual limit on the bytes in flight, Orbax rewrites one manifest many times a
        # second, which a bucket refuses. With none, it commits all arrays at once.
        unlimited = None if is_local(directory) else ocp.BasePyTreeCheckpointHandler()
        self._orbax = ocp.AsyncCheckpointer(ocp.PyTreeCheckpointHandler(handler_impl=unlimited))

    def start_saving(self, checkpoint: epath.Path, tree: PyTree) -> None:
        """Returns once the arrays are off the devices."""
        self._orbax.save(_state_path(checkpoint), args=ocp.args.PyTreeSave(_nest(_stored(tree))))

    def wait(self) -> None:
        self._orbax.wait_until_finished()

    def wait_for_all_processes(self) -> None:
        """It uses no device, so a background thread may call it."""
        if jax.process_count() > 1:
            barrier = ocp.multihost.get_barrier_sync_fn()
            barrier(key=f"t5x_metrics_{next(_barriers)}", timeout_ms=_BARRIER_MILLISECONDS)


def restore(checkpoint: epath.Path, abstract: PyTree) -> PyTree:
    """Reads a tree straight into the structure and shardings of `abstract`, on every process."""
    target = _nest(_stored(abstract))
    args = ocp.args.PyTreeRestore(target, ocp.checkpoint_utils.construct_restore_args(target))
    arrays = by_name(ocp.PyTreeCheckpointer().restore(_state_path(checkpoint), args=args))
    leaves = [
        arrays[name] if x.size else jnp.zeros(x.shape, x.dtype, device=x.sharding)
        for name, x in by_name(abstract).items()
    ]
    return jax.tree.unflatten(jax.tree.structure(abstract), leaves)


def read_to_host(checkpoint: epath.Path, described: Mapping[str, str]) -> dict[str, PyTree]:
    """Takes types like `float32[2, 3]` by name, and returns nested dicts of NumPy arrays."""
    empty = {}
    for name, description in described.items():
        dtype, bracket, sizes = description.partition("[")
        if 0 in (shape := json.loads(bracket + sizes)):
            empty[name] = np.zeros(shape, jnp.dtype(dtype))
    names = [name for name in described if name not in empty]
    wanted = _nest(dict.fromkeys(names, ocp.RestoreArgs(restore_type=np.ndarray)))
    args = ocp.args.PyTreeRestore(wanted, restore_args=wanted, partial_restore=True)
    stored = ocp.PyTreeCheckpointer().restore(_state_path(checkpoint), args=args)
    return _nest(by_name(stored) | empty)


def _stored(tree: PyTree) -> dict[str, Any]:
    """Orbax refuses an array without elements. Its shape says all that there is to it."""
    return {name: x for name, x in by_name(tree).items() if x.size}


def _state_path(checkpoint: epath.Path) -> epath.Path:
    return checkpoint.resolve() / STATE  # Orbax takes no relative path.


def _nest(named: Mapping[str, Any]) -> dict[str, Any]:
    """Plain dicts, so that a checkpoint does not depend on any library's classes."""
    return flax.traverse_util.unflatten_dict(dict(named), sep="/")
