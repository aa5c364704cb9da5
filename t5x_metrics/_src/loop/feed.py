"""Reads batches ahead onto the devices, and knows where in the data training stands."""

import collections
import copy
import hashlib
import itertools
import logging
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax

from t5x_metrics._src.base.batches import to_host
from t5x_metrics._src.base.console import progress
from t5x_metrics._src.base.encoding import encode
from t5x_metrics._src.base.processes import gather
from t5x_metrics._src.base.trees import Batch

_logger = logging.getLogger(__name__)
_READ_AHEAD = 3


class _Prefetched(NamedTuple):
    on_host: Batch
    on_devices: Batch
    state_before: Any = None  # The iterator's, if it is small.


class Feed:
    """Prefetches on a thread.

    Its position is the iterator's state plus the batches that were read ahead. If the iterator
    sets `state_is_small`, a state is taken before each batch, and the position is that alone.
    If it sets `state_is_global`, every process has the same, which holds for any number of them.
    """

    def __init__(self, batches: Iterable[Batch], place: Callable[[Batch], Batch]) -> None:
        if isinstance(batches, str | Mapping) or not isinstance(batches, Iterable):
            raise TypeError(
                f"Training data must be an iterable of batches, not a {type(batches).__name__}. "
                "In gin, write `@make_batches()`, with the `@` and the brackets."
            )
        self._iterator: Any = iter(batches)
        self._place = place
        self._changed = threading.Condition()
        self._reading = threading.Lock()  # Held while the iterator is ahead of `_ready`.
        self._ready: collections.deque[_Prefetched] = collections.deque()
        self._error: BaseException | None = None
        self._closed = False
        self._thread: threading.Thread | None = None
        self._used = 0
        self._state_is_small = getattr(self._iterator, "state_is_small", False)
        self._ready.append(self._prefetch())

    def check(self, shard: tuple[int, int], *, will_save: bool) -> None:
        """Finds now what would otherwise show at the first save, or never."""
        if will_save:
            encode(self.get_position())
        if shard[1] > 1:
            digest = hashlib.sha256(encode(jax.tree.leaves(self._ready[0].on_host))).digest()
            if len(set(dict(gather((shard, digest))).values())) == 1:
                _logger.warning(
                    "Every process reads the same first batch, so examples would count %d times. "
                    "Read only the shard that `Partitioner.data_shard` gives, in evaluation too.",
                    shard[1],
                )

    def start(self, train_steps: int) -> None:
        """Reads no further than training will, so the iterator can be used on afterwards."""
        count = train_steps - self._used - len(self._ready)
        self._thread = threading.Thread(target=self._read, args=(count,), name="Feed", daemon=True)
        self._thread.start()

    def peek(self) -> Batch:
        """Waits for the next batch, which stays next until `advance`."""
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._error)
            if not self._ready and self._error:
                raise self._error
            return self._ready[0].on_devices

    def advance(self) -> None:
        with self._changed:
            self._ready.popleft()
            self._used += 1
            self._changed.notify_all()

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._thread is not None:  # Exiting while it is inside native code can crash.
            self._thread.join(timeout=5)

    def shard_of_position(self, shard: tuple[int, int]) -> tuple[int, int]:
        """Takes the shard that this process reads, and returns what its position stands for."""
        return (0, 1) if getattr(self._iterator, "state_is_global", False) else shard

    def get_position(self) -> dict[str, Any] | None:
        if not self._has_state:
            return None
        with self._reading:
            if self._state_is_small and self._ready:
                return {"iterator": self._ready[0].state_before, "unused": []}
            if self._error:  # The iterator may be past a batch that was never used.
                return None
            unused = [jax.tree.leaves(batch.on_host) for batch in self._ready]
            return {"iterator": copy.deepcopy(self._iterator.get_state()), "unused": unused}

    def resume(self, step: int, position: Mapping[str, Any] | None) -> None:
        """Goes to the batch after `step`: straight to a saved position, or else by reading."""
        if position is not None and self._has_state:
            treedef = jax.tree.structure(self._ready[0].on_host)
            try:
                unused = [self._prepare(jax.tree.unflatten(treedef, x)) for x in position["unused"]]
                self._iterator.set_state(position["iterator"])
            except Exception as error:
                reason = str(error).partition("\n")[0]
                _logger.warning("The saved data position is of no use: %s", reason)
            else:
                self._ready, self._used = collections.deque(unused), step
                return
        if step:
            _logger.info(
                "No usable data position is saved, so the first %d batches are read again. "
                "An iterator with `get_state` and `set_state` resumes at once.",
                step,
            )
            self.advance()
        with progress("skipping used data", step) as update:
            while self._used < step:
                self._next()
                self._used += 1
                update(self._used)

    @property
    def _has_state(self) -> bool:
        return hasattr(self._iterator, "get_state") and hasattr(self._iterator, "set_state")

    def _next(self) -> Batch:
        for batch in itertools.islice(self._iterator, 1):
            return batch
        with self._changed:
            count = self._used + len(self._ready)
        raise ValueError(
            f"The training data ended after {count} batches. Repeat it, or train for fewer steps."
        )

    def _prefetch(self) -> _Prefetched:
        state = self._iterator.get_state() if self._state_is_small else None
        return self._prepare(self._next(), state)

    def _prepare(self, batch: Batch, state_before: Any = None) -> _Prefetched:
        host = to_host(batch)
        return _Prefetched(host, self._place(host), state_before)

    def _read(self, count: int) -> None:
        for _ in range(count):
            with self._changed:
                self._changed.wait_for(lambda: self._closed or len(self._ready) < _READ_AHEAD)
            if self._closed:
                return
            with self._reading:
                try:
                    batch = self._prefetch()
                except BaseException as error:  # Raised in the training thread, in its turn.
                    with self._changed:
                        self._error = error
                        self._changed.notify_all()
                    return
                with self._changed:
                    self._ready.append(batch)
                    self._changed.notify_all()
