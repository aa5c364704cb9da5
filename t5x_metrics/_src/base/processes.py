"""Passes small host values between processes. All must call, in one order, from one thread."""

import pickle
from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from t5x_metrics._src.base.watchdog import note_progress

T = TypeVar("T")


def gather(value: T) -> list[T]:
    """Returns every process's `value`, in process order."""
    note_progress()
    if jax.process_count() == 1:
        return [value]
    payload = np.frombuffer(pickle.dumps(value), np.uint8)
    longest = int(multihost_utils.process_allgather(np.int32(payload.size)).max())
    size = max(1024, 1 << longest.bit_length())  # Few sizes, so few compilations.
    padded = np.pad(payload, (0, size - payload.size))
    return [pickle.loads(row.tobytes()) for row in multihost_utils.process_allgather(padded)]


def on_first_process(function: Callable[[], T]) -> T:
    """Calls `function` on process 0. Every process gets its result, or fails with it."""
    if jax.process_index() != 0:
        result, failure = gather((None, None))[0]
        if failure is not None:
            raise RuntimeError(f"Process 0 failed: {failure}")
        return result  # type: ignore[return-value]
    try:
        value = function()
    except Exception as error:
        gather((None, str(error)))
        raise
    gather((value, None))
    return value
