"""Tells one set of weights from another."""

import hashlib

import jax

from t5x_metrics._src.base.lazy_arrays import checksum_of
from t5x_metrics._src.base.processes import gather
from t5x_metrics._src.base.trees import PyTree, by_name


def weights_digest(variables: PyTree, *, on_all_processes: bool) -> str:
    """Reads one stored tensor at a time. If all processes call it, each reads only its share."""
    arrays = by_name(variables)
    names = list(arrays)
    own = names[jax.process_index() :: jax.process_count()] if on_all_processes else names
    checksums = {name: checksum_of(arrays[name]) for name in own}
    if on_all_processes:
        for share in gather(checksums):
            checksums |= share
    return hashlib.sha256(repr({name: checksums[name] for name in names}).encode()).hexdigest()
