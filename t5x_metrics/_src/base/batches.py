"""Batches as pytrees of arrays: their size, shapes and rows."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from t5x_metrics._src.base.trees import Batch, is_too_wide, key_name


def to_host(batch: Batch) -> Batch:
    """Returns a checked NumPy copy, safe from an iterator that reuses its buffers."""

    def convert(path: tuple[Any, ...], leaf: Any) -> np.ndarray:
        array = _as_numpy(leaf)
        name = key_name(path)
        if array.dtype.kind in "OSU":  # Objects, bytes or text.
            raise TypeError(f"The batch's {name!r} is not numeric. Tokenise it or leave it out.")
        if is_too_wide(array):
            raise ValueError(f"The batch's {name!r} has integers beyond 32 bits, which would wrap.")
        return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))

    if isinstance(batch, Mapping) and jax.tree_util.all_leaves([batch]):
        batch = dict(batch)  # Such as what transformers' collators return.
    batch = jax.tree.map_with_path(convert, batch)
    batch_size(batch)
    return batch


def _as_numpy(leaf: Any) -> np.ndarray:
    torch = sys.modules.get("torch")
    if not torch or not isinstance(leaf, torch.Tensor):
        return np.asarray(leaf)
    if leaf.dtype == torch.bfloat16:  # NumPy has none of its own.
        return leaf.float().numpy(force=True).astype(jax.dtypes.bfloat16)
    return leaf.numpy(force=True)


def count_examples(batch: Batch) -> Any:
    """The rows of a batch, or if it is packed its segments. It may be NumPy's or a traced one."""
    features = batch if isinstance(batch, Mapping) else {}
    names = sorted(
        name
        for name, feature in features.items()
        if str(name).endswith("segment_ids") and getattr(feature, "ndim", 0) == 2
    )
    if not names:
        return batch_size(batch)
    name = "decoder_segment_ids" if "decoder_segment_ids" in names else names[0]
    xp = features[name].__array_namespace__()
    ids = xp.sort(xp.maximum(features[name].astype(np.int32), 0))  # Padding may be -1 too.
    in_each_row = xp.count_nonzero(xp.diff(ids, prepend=0), axis=1)
    if name == "segment_ids":  # BERT calls its token types so, and they may all be 0.
        in_each_row = xp.maximum(in_each_row, 1)
    return in_each_row.sum()


def batch_size(batch: Batch) -> int:
    leading = {leaf.shape[0] for leaf in jax.tree.leaves(batch) if leaf.shape}
    if len(leading) != 1:
        shapes = {key_name(path): leaf.shape for path, leaf in jax.tree.leaves_with_path(batch)}
        raise ValueError(
            f"A batch's arrays must share their first axis, the examples, but are {shapes}."
        )
    return leading.pop()


def signature(batch: Batch) -> Any:
    """Equal for batches that one compiled program serves."""
    leaves, treedef = jax.tree.flatten(batch)
    return treedef, tuple((leaf.shape, leaf.dtype) for leaf in leaves)


def take_rows(batch: Batch, start: int, stop: int) -> Batch:
    return map_rows(lambda leaf: leaf[start:stop], batch)


def map_rows(function: Callable[[Any], Any], batch: Batch) -> Batch:
    """Applies `function` to the arrays that have rows. A scalar holds for any part of a batch."""
    return jax.tree.map(lambda leaf: function(leaf) if leaf.shape else leaf, batch)
