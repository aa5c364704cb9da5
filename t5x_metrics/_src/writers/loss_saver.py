"""Writes and totals a loss that each process computes for itself."""

import math
from collections.abc import Iterable
from typing import Any, Protocol

import jax

from t5x_metrics._src.base.processes import gather
from t5x_metrics._src.writers.writer import AnyWriter

_WRITER_METHODS = ("write_scalars", "add_scalar")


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
