"""For a loop of one's own: summarises raw values between two writes, and over processes."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Mapping
from typing import Any, Protocol

import flax.traverse_util
import jax
import jax.numpy as jnp
import numpy as np

from t5x_metrics._src.base.processes import gather
from t5x_metrics._src.base.trees import as_array
from t5x_metrics._src.metrics.accumulator import Accumulator
from t5x_metrics._src.metrics.statistics import Average, Std
from t5x_metrics._src.metrics.sums import Sum
from t5x_metrics._src.writers.writer import AnyWriter

_WRITER_METHODS = ("write_scalars", "add_scalar")


class LogAggregator:
    """Collects dicts of numbers and arrays, and gives each key's mean, spread and latest value.

    Keys may come and go. `add` does not wait for the device, and memory does not grow with the
    number of logs.

    Args:
      keep_last: how many of the latest logs to summarise, or -1 for all since the last reset.
      provide_mean: give `aggregated/mean` and `aggregated/std` (population) over all elements,
        and `aggregated/sample_size`, the number of logs with the key.
      provide_latest: give `last`.
      reset_on_get: start afresh after `get_logs`.

    >>> aggregator = LogAggregator()
    >>> aggregator.add_list([{"train/loss": 1.0}, {"train/loss": 3.0}])
    >>> aggregator.get_logs()  # doctest: +NORMALIZE_WHITESPACE
    {'train/aggregated/mean/loss': 2.0, 'train/aggregated/std/loss': 1.0,
     'train/aggregated/sample_size/loss': 2, 'train/last/loss': 3.0}
    """

    def __init__(
        self,
        keep_last: int = -1,
        provide_mean: bool = True,
        provide_latest: bool = True,
        reset_on_get: bool = True,
    ) -> None:
        if keep_last != -1 and not (isinstance(keep_last, int | np.integer) and keep_last > 0):
            raise ValueError(f"`keep_last` must be -1 or a positive integer, not {keep_last!r}.")
        if keep_last == -1 and not reset_on_get:
            raise ValueError(
                "With `keep_last=-1` and `reset_on_get=False` no log would ever leave the mean. "
                "Set `keep_last` to a number of logs, or `reset_on_get=True`."
            )
        self._provide_mean = provide_mean
        self._provide_latest = provide_latest
        self._reset_on_get = reset_on_get
        # Logs wait in `_recent` if they may yet fall out of the window.
        self._recent: collections.deque[dict[str, LogEntry]] = collections.deque(
            maxlen=max(int(keep_last), 0)
        )
        self._totals: dict[str, LogEntry] = {}

    def add(self, logs: Mapping[str, Any]) -> None:
        """Adds one log. The keys of nested dicts are joined by `/`."""
        flat = flax.traverse_util.flatten_dict(dict(logs), sep="/")
        entries = {key: _entry(key, value) for key, value in flat.items()}
        if self._recent.maxlen:
            self._recent.append(entries)
        else:
            _fold(self._totals, entries)

    def add_list(self, list_of_logs: Iterable[Mapping[str, Any]]) -> None:
        """Adds logs in order."""
        for logs in list_of_logs:
            self.add(logs)

    def get_logs(self) -> dict[str, Any]:
        """Waits for the device and returns the summary, which is empty if nothing was added."""
        totals = dict(self._totals)
        for entries in self._recent:
            _fold(totals, entries)
        logs: dict[str, Any] = {}
        for key, entry in totals.items():
            if self._provide_mean:
                values = entry.statistics.compute()
                for name in ("mean", "std", "sample_size"):
                    named = {key: values[name].item()}
                    logs |= metrics_assign_group(named, f"aggregated/{name}", -1)
            if self._provide_latest:
                last = np.asarray(entry.last)
                logs |= metrics_assign_group({key: last if last.ndim else last.item()}, "last", -1)
        if self._reset_on_get:
            self._recent.clear()
            self._totals = {}
        return logs


def metrics_assign_group(
    metrics_dict: Mapping[str, Any], group: str, index: int = 0
) -> dict[str, Any]:
    """Inserts `group` before part `index` of each key, modulo its number of `/`-separated parts.

    >>> metrics_assign_group({"a/b": 1}, "g"), metrics_assign_group({"a/b": 1}, "g", -1)
    ({'g/a/b': 1}, {'a/g/b': 1})
    """
    grouped = {}
    for key, value in metrics_dict.items():
        parts = key.split("/")
        parts.insert(index % len(parts), group)
        grouped["/".join(parts)] = value
    return grouped


@dataclasses.dataclass(frozen=True)
class LogEntry:
    statistics: Any  # One log's metrics, or an Accumulator of them.
    last: Any


def _entry(key: str, value: Any) -> LogEntry:
    # The last value is a copy, because the caller may donate or overwrite its array.
    if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
        statistics, last = _measure(as_array(value))
        return LogEntry(statistics, last)
    host = np.array(value)
    if host.dtype.kind in "OSU":
        raise TypeError(f"Log {key!r} is a {type(value).__name__}, not numbers.")
    return LogEntry(_measure_on_host(host.astype(np.float64)), host)


@jax.jit
def _measure(values: jax.Array) -> tuple[dict[str, Any], jax.Array]:
    mean, std = Average.from_model_output(values), Std.from_model_output(values)
    return {"mean": mean, "std": std, "sample_size": Sum(1)}, jnp.copy(values)


@np.errstate(all="ignore")
def _measure_on_host(values: Any) -> dict[str, Any]:
    """Keeps the digits that float32 would lose, as of two timestamps a second apart."""
    count: Any = np.float32(values.size)
    mean = values.sum() / max(values.size, 1)
    rounded_mean = mean.astype(np.float32)
    squared_deviations = np.square(values - mean).sum()
    residuals: Any = np.array([0, mean - rounded_mean, 0], np.float32)
    std = Std(count, rounded_mean, squared_deviations, residuals)
    return {"mean": Average(values.sum(), count), "std": std, "sample_size": Sum(1)}


def _fold(totals: dict[str, LogEntry], entries: Mapping[str, LogEntry]) -> None:
    for key, entry in entries.items():
        acc = totals[key].statistics if key in totals else Accumulator.create(entry.statistics)
        totals[key] = LogEntry(acc.add(entry.statistics), entry.last)


class PyTorchWriter(Protocol):
    def add_scalar(self, tag: str, value: float, step: int, /) -> None: ...


class LossSaver:
    """Averages a loss over the processes of a `jax.distributed` job, in float64.

    Every process must make the same calls. Each call reads the loss, and so waits for it. A
    process that had no examples passes `None`, and is left out of the mean.

    Args:
      writer: has `write_scalars` as in CLU or `add_scalar` as in PyTorch; used on process 0.

    >>> saver = LossSaver()
    >>> saver.accumulate(1.0); saver.accumulate(2.0)
    >>> saver.total_loss, saver.average_loss
    (3.0, 1.5)
    """

    def __init__(self, writer: AnyWriter | PyTorchWriter | None = None) -> None:
        if writer is not None and not any(hasattr(writer, m) for m in _WRITER_METHODS):
            raise TypeError(f"{writer!r} is no writer: it has none of {_WRITER_METHODS}.")
        self.writer = writer
        self.clear()

    def clear(self) -> None:
        """Resets the total."""
        self.total_loss = 0.0
        self._count = 0

    def add(self, loss: Any, step: int, epoch: int | None = None) -> None:
        """Writes the mean over workers as `loss`, or as `loss (epoch N)`."""
        losses = _of_all_workers(loss)
        if self.writer is None or jax.process_index() != 0 or not losses:
            return
        tag = "loss" if epoch is None else f"loss (epoch {epoch})"
        mean = self.mean_reduce(losses)
        if hasattr(self.writer, "write_scalars"):
            self.writer.write_scalars(step, {tag: mean})
        else:
            self.writer.add_scalar(tag, mean, step)

    def accumulate(self, loss: Any) -> None:
        """Adds the mean over workers to `total_loss`."""
        if losses := _of_all_workers(loss):
            self.total_loss += self.mean_reduce(losses)
            self._count += 1

    @property
    def average_loss(self) -> float:
        """The mean of the accumulated losses, or NaN if there are none."""
        return self.total_loss / self._count if self._count else math.nan

    @staticmethod
    def mean_reduce(values: Iterable[Any]) -> float:
        """Returns the mean of scalars, or NaN of none."""
        numbers = [_to_float(value) for value in values]
        return sum(numbers) / len(numbers) if numbers else math.nan


def _of_all_workers(loss: Any) -> list[float]:
    own = None if loss is None else _to_float(loss)
    return [value for value in gather(own) if value is not None]


def _to_float(loss: Any) -> float:
    if math.prod(getattr(loss, "shape", ())) != 1:
        raise ValueError(f"A loss must be a scalar, not of shape {loss.shape}. Take its mean.")
    return float(loss.item() if hasattr(loss, "item") else loss)
