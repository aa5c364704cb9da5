"""The stateful form of a metric, for plain Python loops."""

from collections.abc import Mapping
from typing import Any

import clu.metrics
import jax

from t5x_metrics._src.metrics.accumulator import Accumulator, compute_on_host
from t5x_metrics._src.metrics.layout import Layout, layout_of
from t5x_metrics._src.metrics.trees import set_step_metrics_num_steps, set_time_metrics_duration


class Running:
    """Keeps the running value of any CLU metric class, with the `Accumulator`'s precision.

    Given a dict of classes or a CLU `Collection` class, it passes each update to all of them,
    and computes a dict.

    >>> from t5x_metrics import Average
    >>> mean = Running(Average)
    >>> mean.update(values=[1.0, 1.0, 1.0])
    >>> float(mean(values=[5.0])), float(mean.compute())
    (5.0, 2.0)
    """

    _members: "dict[str, Running] | None" = None  # In place of `_metric_cls`.

    def __init__(
        self,
        metric_cls: type[clu.metrics.Metric] | type[clu.metrics.Collection] | Mapping[str, Any],
    ) -> None:
        if isinstance(metric_cls, type) and issubclass(metric_cls, clu.metrics.Collection):
            metric_cls = metric_cls.__annotations__  # As CLU finds them.
        if isinstance(metric_cls, Mapping):
            self._members = {name: Running(member) for name, member in metric_cls.items()}
        elif isinstance(metric_cls, type) and issubclass(metric_cls, clu.metrics.Metric):
            self._metric_cls = metric_cls
        else:
            raise TypeError(
                "Running takes a metric class, such as Average, a dict of them or a Collection "
                f"class, not {metric_cls!r}."
            )
        self.reset()

    def reset(self) -> None:
        """Forgets all updates."""
        # One Accumulator for each kind of state, because auxiliary losses may come and go.
        self._accumulators: dict[Layout, Accumulator] = {}
        self._uncompiled: Any = None
        self._updates = 0
        for member in (self._members or {}).values():
            member.reset()

    def update(self, *args: Any, **outputs: Any) -> None:
        """Adds one batch, given as to the metric's `from_model_output`."""
        self._add(self._measure(args, outputs))

    def __call__(self, *args: Any, **outputs: Any) -> Any:
        """Adds one batch, and returns the value of that batch alone."""
        metric = self._measure(args, outputs)
        value = self._value_of(metric)
        self._add(metric)
        return value

    def compute(self, duration: float | None = None) -> Any:
        """Returns the value over all updates. A time metric needs their `duration` in seconds."""
        if self._members is not None:
            return {name: member.compute(duration) for name, member in self._members.items()}
        if self._accumulators:
            return compute_on_host(list(self._accumulators.values()), None, duration)
        metric = self._metric_cls.empty() if self._uncompiled is None else self._uncompiled
        metric = set_step_metrics_num_steps(metric, self._updates)
        if duration is not None:
            metric = set_time_metrics_duration(metric, duration)
        return metric.compute()

    def _measure(self, args: tuple[Any, ...], outputs: dict[str, Any]) -> Any:
        """Apart from `_add`, so that a batch that one member refuses changes none."""
        if self._members is None:
            return self._metric_cls.from_model_output(*args, **outputs)
        return {name: member._measure(args, outputs) for name, member in self._members.items()}

    def _value_of(self, metric: Any) -> Any:
        if self._members is None:
            return metric.compute()
        return {name: member._value_of(metric[name]) for name, member in self._members.items()}

    def _add(self, metric: Any) -> None:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(metric)):
            raise ValueError(
                "A Running changes in place, which cannot be done inside `jax.jit` or `jax.vmap`. "
                "Pass an `Accumulator` in and out of that function instead."
            )
        if self._members is not None:
            for name, member in self._members.items():
                member._add(metric[name])
            return
        layout = None
        if self._uncompiled is None:
            try:
                layout = layout_of(metric)
            except ValueError:  # It collects values, or merges in NumPy.
                if self._accumulators:
                    raise
        if layout is None:
            self._uncompiled = self._uncompiled.merge(metric) if self._updates else metric
        else:
            acc = self._accumulators.get(layout)
            if acc is None:
                acc = Accumulator.create(metric)
            acc = acc.add(metric)
            self._accumulators.pop(layout, None)
            self._accumulators[layout] = acc  # Last, so that the latest merges last.
        self._updates += 1
