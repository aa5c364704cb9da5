"""Finds, before compiling, examples that are too long to run or to be written."""

import logging
import os
from collections.abc import Callable, Mapping

import jax
import numpy as np

from t5x_metrics._src.evaluation.settings import Settings
from t5x_metrics._src.models.abilities import Abilities
from t5x_metrics._src.models.families import family_of

_logger = logging.getLogger(__name__)
Sizes = Mapping[str, np.ndarray]  # By feature, the tokens in each example.


def require_memory(
    sizes: Sizes, model: Abilities, settings: Settings, name_of: Callable[[int], str]
) -> None:
    """Refuses an example if one layer's attention logits would not fit on all the devices.

    Only the built-in models are known to hold those. `name_of` says where an example is.
    """
    if family_of(model.model) is None:
        return
    available = _memory(settings.placement.mesh)
    for feature, lengths in sizes.items():
        longest = min(int(lengths.max()), settings.lengths.get(feature, np.inf))
        needed = 4 * (model.num_heads or 1) * longest**2
        if needed > available:
            raise ValueError(
                f"{name_of(int(lengths.argmax()))}: attention over its {longest:,} tokens of "
                f"{feature} would take {needed / 1e9:,.0f} GB of the {available / 1e9:,.0f} here. "
                f"Cut it with TASK_FEATURE_LENGTHS, such as {{{feature!r}: 512}}."
            )


def warn_of_long_targets(lengths: np.ndarray, decode_length: int, task: str) -> None:
    # A prediction that only lacks its EOS has the target's text.
    if count := int((lengths - 1 > decode_length).sum()):
        _logger.warning(
            "%d of %d targets of %r are longer than the %d tokens that a prediction may have, so "
            "no model could write them. Raise MAX_DECODE_LENGTH to %d.",
            count,
            len(lengths),
            task,
            decode_length,
            lengths.max(),
        )


def _memory(mesh: jax.sharding.Mesh) -> int:
    statistics = mesh.local_devices[0].memory_stats() or {}
    on_host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return statistics.get("bytes_limit", on_host) * mesh.shape["model"]
