"""The Accumulator as an NNX metric: it changes in place, in plain Python or under `nnx.jit`."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import clu.metrics
import clu.values
import flax.errors
import jax
import numpy as np
from flax import nnx

from t5x_metrics._src.metrics.accumulator import Accumulator, compute_on_host, has_layout, has_steps
from t5x_metrics._src.metrics.layout import layout_of
from t5x_metrics._src.metrics.trees import (
    flatten_values,
    set_step_metrics_num_steps,
    set_time_metrics_duration,
)


class _Kept(NamedTuple):
    # One for each kind of state, because auxiliary losses may come and go. The latest is last.
    accumulators: tuple[Accumulator, ...] = ()
    uncompiled: Any = None  # A metric that collects values, or merges in NumPy.
    uncompiled_updates: int | None = None


class Running(nnx.Metric):
    """Keeps the running value of any CLU metric class, with the `Accumulator`'s precision.

    Given a dict of classes or a CLU `Collection` class, it passes each update to all of them,
    and computes a dict. It is an NNX metric: pass it to `nnx.jit`, alone or in `nnx.MultiMetric`.

    >>> from t5x_metrics import Average
    >>> mean = Running(Average)
    >>> mean.update(values=[1.0, 1.0, 1.0])
    >>> float(mean(values=[5.0])), float(mean.compute())
    (5.0, 2.0)
    """

    def __init__(
        self,
        metric_cls: type[clu.metrics.Metric] | type[clu.metrics.Collection] | Mapping[str, Any],
    ) -> None:
        if isinstance(metric_cls, type) and issubclass(metric_cls, clu.metrics.Collection):
            metric_cls = metric_cls.__annotations__  # As CLU finds them.
        if isinstance(metric_cls, Mapping):
            self._names: tuple[str, ...] | None = tuple(metric_cls)
            self._members = nnx.List(map(Running, metric_cls.values()))
        elif isinstance(metric_cls, type) and issubclass(metric_cls, clu.metrics.Metric):
            self._names, self._metric_cls = None, metric_cls
            self._kept = nnx.metrics.MetricState(_Kept(_of_empty_state(metric_cls)))
        else:
            raise TypeError(
                "Running takes a metric class, such as Average, a dict of them or a Collection "
                f"class, not {metric_cls!r}."
            )

    def reset(self) -> None:
        """Forgets all updates. The state keeps its shapes, so no step is compiled again."""
        for one in self._singles():
            one._keep(_Kept(tuple(acc.reset() for acc in one._kept.get_value().accumulators)))

    def update(self, *args: Any, **outputs: Any) -> None:
        """Adds one batch, given as to the metric's `from_model_output`."""
        self._add(self._measure(args, outputs))

    def __call__(self, *args: Any, **outputs: Any) -> Any:
        """Adds one batch, and returns the value of that batch alone."""
        metrics = self._measure(args, outputs)
        values = [metric.compute() for metric in metrics]
        self._add(metrics)
        return self._by_name(iter(values))

    def compute(self, duration: float | None = None) -> Any:
        """Returns the value over all updates. A time metric needs their `duration` in seconds."""
        return self._read(duration, lambda metric: metric.compute())

    def compute_values(self, duration: float | None = None) -> dict[str, clu.values.Value]:
        """Like `compute`, but flat and typed for `write_values`, with the report's plots."""
        return flatten_values(self._read(duration, lambda metric: metric.compute_value()))

    def metrics(self, duration: float | None = None) -> Any:
        """Like `compute`, but returns the merged metrics, for `curves()` or `interval()`."""
        return self._read(duration, lambda metric: metric)

    def _read(self, duration: float | None, read: Callable[[Any], Any]) -> Any:
        return self._by_name(one._value(duration, read) for one in self._singles())

    def _singles(self) -> list["Running"]:
        """Those of one metric class each: itself, or its members' at any depth."""
        if self._names is None:
            return [self]
        return [one for member in self._members for one in member._singles()]

    def _by_name(self, values: Any) -> Any:
        if self._names is None:
            return next(values)
        members = zip(self._names, self._members, strict=True)
        return {name: member._by_name(values) for name, member in members}

    def _measure(self, args: tuple[Any, ...], outputs: dict[str, Any]) -> list[Any]:
        return [one._metric_cls.from_model_output(*args, **outputs) for one in self._singles()]

    def _add(self, metrics: list[Any]) -> None:
        """A batch that one member refuses changes none."""
        pairs = zip(self._singles(), metrics, strict=True)
        for one, kept in [(one, _added(one._kept.get_value(), metric)) for one, metric in pairs]:
            one._keep(kept)

    def _keep(self, kept: _Kept) -> None:
        try:
            self._kept.set_value(kept)
        except flax.errors.TraceContextError as error:
            raise ValueError(
                "A Running changes in place, so a compiled function cannot take it from outside. "
                "Pass an `Accumulator` in and out of that function, or the Running to `nnx.jit`."
            ) from error

    def _value(self, duration: float | None, read: Callable[[Any], Any]) -> Any:
        kept = self._kept.get_value()
        if _is_traced(kept):
            raise ValueError(
                "A Running computes on the host, in 64 bits. Call `compute` outside the compiled "
                "function. Inside it, call the Running itself for one batch's value."
            )
        if used := [acc for acc in kept.accumulators if has_steps(acc)]:
            return compute_on_host(used, None, duration, read)
        metric = self._metric_cls.empty() if kept.uncompiled is None else kept.uncompiled
        metric = set_step_metrics_num_steps(metric, kept.uncompiled_updates or 0)
        if duration is not None:
            metric = set_time_metrics_duration(metric, duration)
        return read(metric)

    def __getstate__(self) -> dict[str, Any]:
        """A stored format, which holds nothing of NNX."""
        if self._names is not None:
            return {"_members": dict(zip(self._names, self._members, strict=True))}
        accumulators, uncompiled, updates = self._kept.get_value()
        return {
            "_metric_cls": self._metric_cls,
            "_accumulators": dict(enumerate(accumulators)),
            "_uncompiled": uncompiled,
            "_updates": updates,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        members = state.get("_members")
        vars(self).update(vars(Running(state["_metric_cls"] if members is None else {})))
        if members is not None:
            self._names, self._members = tuple(members), nnx.List(members.values())
        elif state["_uncompiled"] is not None:
            self._keep(_Kept((), state["_uncompiled"], state["_updates"]))
        else:
            self._keep(_Kept(tuple(state["_accumulators"].values())))


def _of_empty_state(metric_cls: type[clu.metrics.Metric]) -> tuple[Accumulator, ...]:
    """Most batches have the empty state's shapes, and their step is then compiled only once."""
    try:
        shapes = jax.eval_shape(lambda: Accumulator.create(metric_cls.empty()))
    except Exception:  # A user's `empty` may be missing, or raise anything when it is traced.
        return ()
    # In NumPy, since `jax.distributed.initialize` may be yet to come.
    return (jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes),)


def _added(kept: _Kept, metric: Any) -> _Kept:
    if kept.uncompiled is not None:
        return _merged_in_python(kept, metric)
    try:
        layout = layout_of(metric)
    except ValueError:
        if _is_traced((kept, metric)) or any(map(has_steps, kept.accumulators)):
            raise
        return _merged_in_python(kept, metric)
    same = [acc for acc in kept.accumulators if has_layout(acc, layout)]
    others = [acc for acc in kept.accumulators if not has_layout(acc, layout)]
    return _Kept((*others, (same[0] if same else Accumulator.create(metric)).add(metric)))


def _merged_in_python(kept: _Kept, metric: Any) -> _Kept:
    if _is_traced(metric):
        layout_of(metric)  # Raises, with the reason why it cannot be compiled.
    if kept.uncompiled_updates is None:
        return _Kept((), metric, 1)
    return _Kept((), kept.uncompiled.merge(metric), kept.uncompiled_updates + 1)


def _is_traced(tree: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))
