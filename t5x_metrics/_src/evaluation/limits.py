"""Refuses, before any work, an example that is too long for the devices' memory.

XLA says what the model needs. It is asked only about rows that are long enough to be in doubt.
"""

import functools
import logging
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from t5x_metrics._src.base.trees import Batch, PyTree
from t5x_metrics._src.data.kind import Sizes, Widths
from t5x_metrics._src.data.source import USUAL_WIDTH
from t5x_metrics._src.evaluation.settings import Settings
from t5x_metrics._src.models.families import family_of
from t5x_metrics._src.models.protocol import Abilities
from t5x_metrics._src.sharding.placement import Placement

_logger = logging.getLogger(__name__)
# In doubt is a row for which so many copies of a layer's attention logits would not fit.
_COPIES, _COPIES_IN_TRAINING = 4, 32


def require_memory(
    sizes: Sizes, model: Abilities, settings: Settings, name_of: Callable[[int], str]
) -> None:
    """For a pass over the longest row alone. `name_of` says where an example is."""
    _require(sizes, model, settings.placement, name_of, rows=1, trains=False)


def require_memory_to_train(
    sizes: Sizes, model: Abilities, placement: Placement, rows: int, name_of: Callable[[int], str]
) -> None:
    """For the gradient of a microbatch of `rows`, all as wide as the longest example."""
    _require(sizes, model, placement, name_of, rows // placement.mesh.shape["data"], trains=True)


def _require(
    sizes: Sizes,
    model: Abilities,
    placement: Placement,
    name_of: Callable[[int], str],
    rows: int,
    trains: bool,
) -> None:
    if family_of(model.model) is None:  # The batches of other models are not known.
        return
    kind = model.kind
    lengths = [
        np.minimum(sum(sizes.get(feature, 0) for feature in side), kind.context, dtype=np.int64)
        for side in kind.sides
    ]
    widths = tuple(int(np.max(each, initial=1)) for each in lengths)
    width, available = max(widths), _memory(placement.mesh)
    logits = 4 * rows * (model.num_heads or 1) * width**2
    if width <= USUAL_WIDTH or logits * (_COPIES_IN_TRAINING if trains else _COPIES) <= available:
        return
    _logger.info("Compiling, to see whether rows of %d tokens fit in memory.", width)
    measure = functools.partial(_temporary_bytes, model, trains, rows)
    needed = measure(widths)
    # What even a short row needs goes with the parameters, which the mesh may split.
    if needed > available and needed - measure((1,) * len(widths)) > available:
        side = widths.index(width)
        limits = dict.fromkeys(kind.sides[side], USUAL_WIDTH)
        what = f"training on {rows} row(s) as wide as" if trains else "reading"
        raise ValueError(
            f"{name_of(int(lengths[side].argmax()))}: {what} its {width:,} tokens would take "
            f"{needed / 1e9:,.1f} GB of the {available / 1e9:,.1f} here. Shorten it, or limit it "
            f"with TASK_FEATURE_LENGTHS, such as {limits}."
            + (" REMAT and more NUM_MICROBATCHES also save memory." if trains else "")
        )


@functools.lru_cache(8)
def _temporary_bytes(model: Abilities, trains: bool, rows: int, widths: Widths) -> int:
    family: Any = family_of(model.model)
    built_in = family.model  # A subclass may want other features.

    def loss(params: PyTree, batch: Batch) -> jax.Array:
        return built_in.loss_fn(model.model, params, batch, None)[0]

    no_rows = model.kind.layout(widths).to_batch([])
    batch = {name: jax.ShapeDtypeStruct((rows, x.shape[1]), x.dtype) for name, x in no_rows.items()}
    if model.task_names:
        batch["decoder_task_ids"] = batch["decoder_positions"]
    initialize = functools.partial(built_in.get_initial_variables, model.model)
    params = jax.eval_shape(initialize, jax.random.key(0))["params"]
    compiled = jax.jit(jax.grad(loss) if trains else loss).lower(params, batch).compile()
    analysis = compiled.memory_analysis()
    return 0 if analysis is None else analysis.temp_size_in_bytes


def _memory(mesh: jax.sharding.Mesh) -> int:
    statistics = mesh.local_devices[0].memory_stats() or {}
    on_host = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return statistics.get("bytes_limit", on_host) * mesh.shape["model"]
