"""Where each leaf of a tree of metrics lives in the Accumulator's flat buffers."""

import collections
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from t5x_metrics._src.base.trees import by_name
from t5x_metrics._src.metrics.merge_analysis import analyse_merge
from t5x_metrics._src.metrics.stacks import shape_of
from t5x_metrics._src.metrics.trees import is_metric_obj, metric_key

# The buffers of state that adds. Any other state is in a buffer named after its dtype.
FLOAT_SUMS = "float_sums"
INTEGER_SUMS = "integer_sums"


@dataclasses.dataclass(frozen=True)
class Slot:
    """One leaf's place."""

    buffer: str
    start: int
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def adds(self) -> bool:
        return self.buffer in (FLOAT_SUMS, INTEGER_SUMS)

    def read(self, buffers: dict[str, Any]) -> Any:
        buffer = buffers[self.buffer]
        part = buffer[..., self.start : self.start + math.prod(self.shape)]
        return part.reshape(buffer.shape[:-1] + self.shape)


@dataclasses.dataclass(frozen=True)
class Entry:
    """One metric of the tree."""

    key: str
    treedef: Any
    slots: tuple[Slot, ...]

    @property
    def adds(self) -> bool:
        return all(slot.adds for slot in self.slots)


# Compared by identity, so that dispatching a compiled step does not walk the tree.
@dataclasses.dataclass(frozen=True, eq=False)
class Layout:
    treedef: Any
    entries: tuple[Entry, ...]
    buffers: dict[str, jax.ShapeDtypeStruct]

    @functools.cached_property
    def slots(self) -> list[Slot]:
        return [slot for entry in self.entries for slot in entry.slots]

    def flatten(self, metrics: Any, stack: tuple[int, ...]) -> list[Any]:
        """Returns the leaves of `metrics`, after checking that they fit, stacked as `stack`."""
        leaves, treedef = jax.tree.flatten(metrics)
        # JAX's `==` takes two dataclasses with equally many fields as equal; its hash does not.
        if treedef != self.treedef or hash(treedef) != hash(self.treedef):
            self._check_same_metrics({key: jax.tree.structure(m) for key, m in _by_key(metrics)})
        remaining = iter(leaves)
        for entry in self.entries:
            for slot in entry.slots:
                _check_leaf(entry.key, slot, next(remaining), stack)
        return leaves

    def is_unstacked(self, metrics: Any) -> bool:
        return [shape_of(x) for x in jax.tree.leaves(metrics)] == [x.shape for x in self.slots]

    def slots_by_name(self) -> dict[str, Slot]:
        """Each leaf's place, under `<metric>/<field>`."""
        slots = {}
        for entry in self.entries:
            for field, slot in by_name(entry.treedef.unflatten(entry.slots)).items():
                name = f"{entry.key}/{field}"
                if name in slots:
                    raise ValueError(f"Two metrics have state named {name!r}. Rename one of them.")
                slots[name] = slot
        return slots

    def check_same(self, other: "Layout") -> None:
        """Raises unless buffers mean the same in both."""
        self._check_same_metrics({entry.key: entry.treedef for entry in other.entries})
        for mine, theirs in zip(self.entries, other.entries, strict=True):
            if mine.slots != theirs.slots:
                raise ValueError(
                    f"Metric {mine.key!r} has state of other shapes or dtypes in the two "
                    "Accumulators. Create both from the same metrics."
                )

    def _check_same_metrics(self, treedefs: dict[str, Any]) -> None:
        # By name: `from_fun` and `Collection.create` make a new class on every call.
        new = {key: _describe(treedef) for key, treedef in treedefs.items()}
        old = {entry.key: _describe(entry.treedef) for entry in self.entries}
        for key in [*old, *new]:
            if old.get(key) != new.get(key):
                raise ValueError(
                    f"Metric {key!r} was {old.get(key, 'absent')} when the Accumulator was "
                    f"created, and is {new.get(key, 'absent')} now. Return the same metrics on "
                    "every step, with a mask where one has no data."
                )
        if list(old) != list(new):
            raise ValueError(f"The metrics changed order, from {list(old)} to {list(new)}.")


def layout_of(metrics: Any) -> Layout:
    """Returns the layout of a tree of metrics: the same object for the same kind of tree."""
    described = tuple((key, *_abstract(key, metric)) for key, metric in _by_key(metrics))
    return _build(jax.tree.structure(metrics), described)


@functools.lru_cache(maxsize=256)
def _build(treedef: Any, described: tuple[Any, ...]) -> Layout:
    sizes: dict[str, int] = collections.defaultdict(int)
    entries = []
    for key, metric_treedef, leaves in described:
        try:
            analysed = analyse_merge(metric_treedef, leaves)
        except Exception as error:
            raise _uncompilable(key, str(error).partition("\n")[0]) from error
        slots = []
        for leaf, adds in analysed:
            buffer = leaf.dtype.name
            if adds and jnp.issubdtype(leaf.dtype, jnp.floating):
                buffer = FLOAT_SUMS
            elif adds and jnp.issubdtype(leaf.dtype, jnp.integer):
                buffer = INTEGER_SUMS
            slots.append(Slot(buffer, sizes[buffer], leaf.shape, leaf.dtype))
            sizes[buffer] += leaf.size
        entries.append(Entry(key, metric_treedef, tuple(slots)))

    has_float64 = any(slot.dtype == np.float64 for entry in entries for slot in entry.slots)
    # A sum takes two rows: a float and its rounding error, or the two halves of an int64.
    sum_dtypes = {FLOAT_SUMS: np.float64 if has_float64 else np.float32, INTEGER_SUMS: np.uint32}
    buffers = {}
    for name, size in sizes.items():
        if name in sum_dtypes:
            buffers[name] = jax.ShapeDtypeStruct((2, size), sum_dtypes[name])
        else:
            buffers[name] = jax.ShapeDtypeStruct((size,), jnp.dtype(name))
    return Layout(treedef, tuple(entries), buffers)


def _by_key(metrics: Any) -> list[tuple[str, Any]]:
    found = jax.tree.leaves_with_path(metrics, is_leaf=is_metric_obj)
    return [(metric_key(path, metric), metric) for path, metric in found]


def not_a_metric(key: str, node: Any) -> TypeError:
    return TypeError(
        f"{key!r} is a {type(node).__name__}, not a metric. Wrap it in one, such as "
        "`Average.from_model_output(value)`."
    )


def _abstract(key: str, metric: Any) -> tuple[Any, tuple[jax.ShapeDtypeStruct, ...]]:
    if not is_metric_obj(metric):
        raise not_a_metric(key, metric)
    leaves, treedef = jax.tree.flatten(metric)
    if leaves and leaves[0] is metric:
        raise _uncompilable(key, "it is no pytree; decorate it with `@flax.struct.dataclass`.")
    try:
        return treedef, tuple(jax.ShapeDtypeStruct(shape_of(x), _dtype(x)) for x in leaves)
    except TypeError as error:
        raise _uncompilable(key, "its state holds something that is no number.") from error


def _dtype(leaf: Any) -> np.dtype:
    dtype = np.dtype(getattr(leaf, "dtype", type(leaf)))
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        return np.dtype(np.float32)
    if dtype.kind not in "biufc":
        raise TypeError(f"{dtype} is not numeric.")
    return np.dtype(jax.dtypes.canonicalize_dtype(dtype))


def _check_leaf(key: str, slot: Slot, leaf: Any, stack: tuple[int, ...]) -> None:
    if stack and shape_of(leaf) != stack + slot.shape:
        raise ValueError(
            f"Metric {key!r} has state of shape {shape_of(leaf)}, and an Accumulator that is "
            f"stacked as {stack} needs {stack + slot.shape}. Give each entry its own metrics, or "
            "call `add` inside `jax.vmap`."
        )
    if shape_of(leaf) != stack + slot.shape:
        raise ValueError(
            f"Metric {key!r} has state of shape {shape_of(leaf)}, but had {slot.shape} when the "
            "Accumulator was created. Reduce over the batch in `from_model_output`, and create "
            "the Accumulator from a real step's metrics."
        )
    if slot.dtype.kind in "biu" and _dtype(leaf).kind not in "biu":
        raise ValueError(
            f"Metric {key!r} holds floats, but held integers when the Accumulator was created. "
            "Use floats from the start."
        )


def _describe(treedef: Any) -> str:
    return str(treedef).removeprefix("PyTreeDef(").removesuffix(")").replace("CustomNode", "")


def _uncompilable(key: str, reason: str) -> ValueError:
    return ValueError(
        f"Metric {key!r} cannot be compiled: {reason} Give it a state of fixed shapes that merges "
        "with `jax.numpy`, or update a `Running` outside the compiled step."
    )
