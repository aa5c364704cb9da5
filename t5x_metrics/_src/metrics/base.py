"""The base class: a frozen pytree whose fields declare how they merge."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import clu.metrics
import flax.struct
import jax
import jax.numpy as jnp


def merged_by(merge: Callable[[Any, Any], Any], empty: float) -> Any:
    """Declares a `Metric` field that merges by `merge` and starts from `empty`.

    >>> class Widest(Metric):
    ...     width: jax.Array = merged_by(jnp.maximum, empty=0.0)
    >>> float(Widest.empty().merge(Widest(3.0)).merge(Widest(2.0)).width)
    3.0
    """
    return flax.struct.field(metadata={"merge": merge, "empty": empty})


class Metric(clu.metrics.Metric, flax.struct.PyTreeNode):
    """A CLU metric whose fields merge by adding, unless declared with `merged_by`.

    A subclass lists its fields and writes `from_model_output` and `compute`.

    >>> from t5x_metrics import weigh
    >>> class RootMeanSquare(Metric):
    ...     squares: jax.Array
    ...     count: jax.Array
    ...
    ...     @classmethod
    ...     def from_model_output(cls, values, mask=None, weights=None, **_):
    ...         values, weights = weigh(values, mask, weights)
    ...         return cls((weights * values**2).sum(), weights.sum())
    ...
    ...     def compute(self):
    ...         return jnp.sqrt(self.squares / self.count)
    >>> first, second = RootMeanSquare.from_model_output(1), RootMeanSquare.from_model_output(7)
    >>> float(first.merge(second).compute())
    5.0
    """

    _forwarded: ClassVar[tuple[str, ...]] = ("mask", "weights")  # By `from_fun`.

    @classmethod
    def empty(cls) -> Self:
        """Returns the state before any data, which `merge` ignores."""
        starts = {f.name: jnp.float32(f.metadata.get("empty", 0)) for f in _state_fields(cls)}
        return cls(**starts)

    def merge(self, other: Self) -> Self:
        """Returns the state of both metrics' data together."""
        merged = {}
        for field in _state_fields(self):
            mine, theirs = getattr(self, field.name), getattr(other, field.name)
            try:
                merge = functools.partial(_merge_leaf, field.metadata.get("merge", operator.add))
                merged[field.name] = jax.tree.map(merge, mine, theirs)
            except (TypeError, ValueError) as error:
                name = f"{type(self).__name__}.{field.name}"
                raise ValueError(f"Cannot merge `{name}`: {error}") from error
        return self.replace(**merged)

    def reduce(self) -> Self:
        """Merges along the first axis of the state, as after `jax.lax.all_gather`."""
        return super().reduce() if jax.tree.leaves(self) else self

    @classmethod
    @functools.cache  # One class per name, so that states from two calls are the same pytree.
    def from_output(cls, name: str) -> type[Self]:
        """Returns a subclass that measures the model output `name`, with its mask and weights."""

        def pick(**outputs: Any) -> Any:
            if name not in outputs:
                raise ValueError(
                    f"{cls.__name__} reads the output {name!r}, but was given {sorted(outputs)}."
                )
            return outputs[name]

        return cls.from_fun(pick)

    @classmethod
    def from_fun(cls, fun: Callable[..., Any]) -> type[Self]:
        """Returns a subclass that measures `fun(**outputs)`, with the outputs' mask and weights.

        If `fun` returns a mapping, that is passed by keyword and may bring its own mask or weights.
        """
        build = cls.from_model_output.__func__  # type: ignore[attr-defined]

        def from_model_output(subclass: type[Self], **outputs: Any) -> Self:
            result = fun(**outputs)
            forwarded = {key: outputs[key] for key in cls._forwarded if key in outputs}
            if isinstance(result, Mapping):
                return build(subclass, **(forwarded | dict(result)))
            return build(subclass, result, **forwarded)

        return type(cls.__name__, (cls,), {"from_model_output": classmethod(from_model_output)})


def variant(cls: Any, **settings: Any) -> Any:
    """Returns the one subclass of `cls` that has these class attributes."""
    return _subclass(cls, tuple(settings.items()))


@functools.cache
def _subclass(cls: Any, settings: tuple[tuple[str, Any], ...]) -> Any:
    # In the name, because the Accumulator tells metrics apart by it.
    shown = ", ".join(f"{name}={getattr(value, '__name__', value)}" for name, value in settings)
    return type(f"{cls.__name__}({shown})", (cls,), dict(settings))


def _state_fields(metric: Any) -> list[dataclasses.Field[Any]]:
    return [f for f in dataclasses.fields(metric) if f.metadata.get("pytree_node", True)]


def _merge_leaf(merge: Callable[[Any, Any], Any], mine: Any, theirs: Any) -> Any:
    # A scalar may meet an array, because `empty()` cannot know the shape.
    if jnp.ndim(mine) and jnp.ndim(theirs) and jnp.shape(mine) != jnp.shape(theirs):
        raise ValueError(f"the shapes {jnp.shape(mine)} and {jnp.shape(theirs)} differ.")
    with jax.numpy_dtype_promotion("standard"):
        return merge(mine, theirs)
