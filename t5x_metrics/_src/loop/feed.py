"""Reads batches ahead onto the devices, and knows where in the data training is."""

import collections
import copy
import hashlib
import itertools
import logging
import math
import threading
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from t5x_metrics._src.base.batches import batch_size, count_examples, signature, to_host
from t5x_metrics._src.base.console import progress
from t5x_metrics._src.base.encoding import encode
from t5x_metrics._src.base.processes import gather
from t5x_metrics._src.base.trees import Batch
from t5x_metrics._src.loop.epochs import BatchPlace, EpochReader
from t5x_metrics._src.sharding.placement import Placement, put

_logger = logging.getLogger(__name__)
_MOST_COMPARED = 16  # Batches.
_READ_AHEAD = 3


class _Prefetched(NamedTuple):
    on_host: Batch
    on_devices: Batch | None  # `None` if that takes the other processes' rows.
    place: BatchPlace
    examples: int
    may_be_uneven: bool  # Among the processes.
    state_before: Any  # The iterator's, if it is small.


class Feed:
    """Prefetches on a thread.

    Its position is the iterator's state plus the batches that were read ahead. If the iterator
    sets `state_is_small`, a state is taken before each batch, and the position is that alone.
    If it sets `state_is_global`, every process has the same, which holds for any number of them.
    They then have equally many batches, and `shards_are_even` says so of the last one read.

    Attributes:
      own_examples: in the batches that this process has used since it was launched.
    """

    def __init__(self, reader: EpochReader, placement: Placement) -> None:
        reader.start()
        self._reader, self._placement = reader, placement
        self._changed = threading.Condition()
        self._reading = threading.Lock()  # Held while the iterator is ahead of `_ready`.
        self._ready: collections.deque[_Prefetched] = collections.deque()
        self._error: BaseException | None = None
        self._closed = self._has_ended = False
        self._thread: threading.Thread | None = None
        self._used = self.own_examples = 0
        self._last_place = BatchPlace()
        self._last_batch: Batch = None
        self._next_batch: Batch = None  # The global one, once it was asked for.
        self._state_is_small = getattr(reader.iterator, "state_is_small", False)
        self._state_is_global = getattr(reader.iterator, "state_is_global", False)
        self._fingerprint = getattr(reader.iterator, "fingerprint", None)
        # Comparing shards holds each step up, which data that may never end is spared.
        has_epochs = bool(reader.epochs or (reader.length and reader.most_passes > 1))
        _, num_shards = placement.data_shard
        self._compares = has_epochs and num_shards > 1 and not self._state_is_global
        self._prefetch()

    def check(self, *, will_save: bool) -> None:
        """Finds now what would otherwise show at the first save, or never."""
        if will_save:
            encode(self.get_position())
        if not self._state_is_global:  # Such data shards itself, and its rows may be alike.
            first = [batch.on_host for batch in self._ready]
            require_own_shards(self._placement, lambda: first, "the training data")

    def start(self, train_steps: int | None) -> None:
        """Reads no further than training will, so the iterator can be used on afterwards."""
        count = math.inf if train_steps is None else train_steps - self._used - len(self._ready)
        self._thread = threading.Thread(target=self._read, args=(count,), name="Feed", daemon=True)
        self._thread.start()

    def has_next(self) -> bool:
        """Waits for a batch, or the end of all processes' data. A failure is left to `peek`."""
        if self._next_batch is not None:
            return True
        own = self._wait_for_own()
        if own is None and self._error:
            return True
        if own is None:
            if self._compares:  # Other processes may have batches left.
                self._next_batch = place_together(self._placement, None, None)
        elif self._compares or own.may_be_uneven:
            self._next_batch = place_together(self._placement, own.on_host, own.on_devices)
        elif own.on_devices is None:
            raise ValueError(
                f"A shard of {batch_size(own.on_host)} row(s) does not split over this process's "
                "devices. Drop the short batch, or train by `epochs`, which joins such shards."
            )
        else:
            self._next_batch = own.on_devices
        return self._next_batch is not None

    def peek(self) -> Batch:
        """Waits for the next batch, which stays next until `advance`."""
        if not self.has_next():
            raise self._ended()
        if self._next_batch is None and self._error:
            raise self._error
        return self._next_batch

    def advance(self) -> None:
        with self._changed:
            if self._wait_for_own():  # Else only other processes had data left.
                own = self._ready.popleft()
                self._last_place, self._last_batch = own.place, own.on_host
                self.own_examples += own.examples
            self._next_batch = None
            self._used += 1
            self._changed.notify_all()

    def epochs_read(self) -> float | None:
        """Of this process's batches, or `None` while the length of an epoch is not known."""
        last, each = self._last_place, self._reader.epochs_in_a_pass
        # With epochs, the run waits for the next batch in any case.
        if self._reader.epochs and self._has_finished_epoch():
            return float(each * (last.epoch + 1))
        length = last.earlier_length or self._reader.length
        if not length:
            return None
        return each * (last.epoch + min(last.number / length, 1.0))

    def close(self) -> None:
        with self._changed:
            self._closed = True
            self._changed.notify_all()
        if self._thread is not None:  # Exiting while it is inside native code can crash.
            self._thread.join(timeout=5)

    def shard_of_position(self, shard: tuple[int, int]) -> tuple[int, int]:
        """Takes the shard that this process reads, and returns what its position stands for."""
        return (0, 1) if self._state_is_global else shard

    def get_position(self) -> dict[str, Any]:
        return {**self._place_in_data(), "fingerprint": self._fingerprint}

    def _place_in_data(self) -> dict[str, Any]:
        with self._reading:
            if self._state_is_small and self._ready:
                return {"iterator": self._ready[0].state_before, "unused": []}
            # After an error the iterator may be past a batch that was never used.
            if self._error or not self._has_state:
                return {"places": [self._last_place], "last_batch": digest_of(self._last_batch)}
            return {
                "iterator": copy.deepcopy(self._reader.iterator.get_state()),
                "unused": [jax.tree.leaves(batch.on_host) for batch in self._ready],
                "places": [self._last_place, *(batch.place for batch in self._ready)],
            }

    def resume(self, step: int, position: Mapping[str, Any] | None) -> None:
        """Goes to the batch after `step`: straight to a saved position, or else by reading."""
        position = position or {}
        if len({position.get("fingerprint"), self._fingerprint} - {None}) > 1:
            raise _other_epochs(
                "the data, or its batch size, lengths, packing or seed, has changed."
            )
        count = len(position.get("unused", ()))
        in_first_epoch = [BatchPlace(number=step + ahead) for ahead in range(count + 1)]
        places = [BatchPlace(*place) for place in position.get("places", in_first_epoch)]
        self._next_batch = None
        if "iterator" in position and self._has_state and self._go_to(position, places):
            self._used, self._last_place = step, places[0]
        elif step:
            self._read_again(step, places[0])
            if position.get("last_batch") not in (None, digest_of(self._last_batch)):
                _logger.warning(
                    "The data gives another batch for step %d than it did before, so from here "
                    "its order differs from that of an unbroken run. Seed all that it draws from.",
                    step,
                )

    @property
    def _has_state(self) -> bool:
        iterator = self._reader.iterator
        return hasattr(iterator, "get_state") and hasattr(iterator, "set_state")

    def _go_to(self, position: Mapping[str, Any], places: list[BatchPlace]) -> bool:
        try:
            treedef = jax.tree.structure(self._ready[0].on_host)
            unused = [
                self._prepare(jax.tree.unflatten(treedef, leaves), place)
                for leaves, place in zip(position["unused"], places[1:], strict=True)
            ]
            self._reader.go_to(places[-1], position["iterator"])
        except Exception as error:
            reason = str(error).partition("\n")[0]
            if self._state_is_global and self._reader.epochs:
                raise _other_epochs(reason) from None
            _logger.warning("The saved data position is of no use: %s", reason)
            return False
        self._ready = collections.deque(unused)
        return True

    def _read_again(self, step: int, last: BatchPlace) -> None:
        last_batch = self._ready.popleft().on_host if self._ready else None
        if self._reader.can_start_at(last):
            self._reader.start(last)
            done, count = 0, last.number
        else:
            done, count = 1, step
            _logger.info(
                "No usable data position is saved, so the first %d batches are read again. "
                "An iterator with `get_state` and `set_state` resumes at once.",
                step,
            )
        with progress("skipping used data", count) as update:
            while done < count and (batch := self._reader.read()) is not None:
                last_batch, done = batch, done + 1
                update(done)
        if done < count and not self._reader.epochs:
            raise self._ended()
        self._used, self._last_place = step, self._reader.place
        self._last_batch = None if last_batch is None else to_host(last_batch)

    def _ended(self) -> ValueError:
        return ValueError(
            f"The training data ended after {self._reader.place.number} batches. Repeat it, train "
            "for fewer steps, or give `epochs` (EPOCHS) in place of the step count."
        )

    def _has_finished_epoch(self) -> bool:
        """Whether the batch that was used last ended one. It waits for the next to tell."""
        upcoming = self._wait_for_own()
        if upcoming is None:
            return self._error is None
        return upcoming.place.epoch > self._last_place.epoch

    def _wait_for_own(self) -> _Prefetched | None:
        with self._changed:
            self._changed.wait_for(lambda: self._ready or self._error or self._has_ended)
            # A resumed run may have fewer epochs than it had read ahead into.
            if self._ready and self._ready[0].place.epoch < self._reader.most_passes:
                return self._ready[0]
            return None

    def _prefetch(self) -> None:
        state = self._reader.iterator.get_state() if self._state_is_small else None
        batch = self._reader.read()
        prepared = None if batch is None else self._prepare(batch, self._reader.place, state)
        with self._changed:
            if prepared is None:
                self._has_ended = True
            else:
                self._ready.append(prepared)
            self._changed.notify_all()

    def _prepare(self, batch: Batch, place: BatchPlace, state_before: Any = None) -> _Prefetched:
        host = to_host(batch)
        placed = place_alone(self._placement, host)
        is_even = getattr(self._reader.iterator, "shards_are_even", True)
        examples = int(count_examples(host))
        return _Prefetched(host, placed, place, examples, not is_even, state_before)

    def _read(self, count: float) -> None:
        while count > 0 and not self._has_ended:
            count -= 1
            with self._changed:
                self._changed.wait_for(lambda: self._closed or len(self._ready) < _READ_AHEAD)
            if self._closed:
                return
            with self._reading:
                try:
                    self._prefetch()
                except BaseException as error:  # Raised in the training thread, in its turn.
                    with self._changed:
                        self._error = error
                        self._changed.notify_all()
                    return


def digest_of(batch: Batch) -> str:
    return hashlib.sha256(encode(jax.tree.leaves(batch))).hexdigest()


def require_own_shards(
    placement: Placement, read: Callable[[], Iterable[Batch]], data: str
) -> None:
    """Reads until the shards differ, as they usually do at once. Every process calls it."""
    shard, num_shards = placement.data_shard
    if num_shards == 1:
        return
    batches = (batch for batch in map(to_host, read()) if batch_size(batch))
    compared = 0
    for digest in itertools.chain(map(digest_of, itertools.islice(batches, _MOST_COMPARED)), [""]):
        if len(set(dict(gather((shard, digest))).values())) > 1:
            return
        compared += bool(digest)
    if compared:
        raise ValueError(
            f"Every process reads the same batches of {data}, so each example would count "
            f"{num_shards} times. Have each read only its own shard, which "
            "`Partitioner.data_shard` gives as (index, count)."
        )


def place_alone(placement: Placement, own: Batch) -> Batch | None:
    """The global batch if all shards are like this one, or `None` if that takes their rows."""
    _, num_shards = placement.data_shard
    if num_shards == 1:
        return _place_whole(placement, own)
    rows = batch_size(own) * num_shards
    splits = rows > 0 and rows % placement.mesh.shape["data"] == 0
    return placement.shard_batch(own) if splits else None


def place_together(placement: Placement, own: Batch | None, placed: Batch | None) -> Batch | None:
    """Takes what `place_alone` gave. Returns `None` if no process has a batch left.

    Every process calls it, and waits for the steps under way.
    """
    shapes = gather(None if own is None else signature(own)[1])
    if len(set(shapes)) == 1 and (own is None or placed is not None):
        return placed
    shard, _ = placement.data_shard
    by_shard = dict(gather((shard, own)))
    parts = [by_shard[index] for index in sorted(by_shard) if by_shard[index] is not None]

    def join(first: np.ndarray, *others: np.ndarray) -> np.ndarray:
        return np.concatenate([first, *others]) if first.shape else first

    return _place_whole(placement, jax.tree.map(join, *parts))


def _place_whole(placement: Placement, batch: Batch) -> Batch:
    """Nothing is padded, since a model need not know how to ignore a row.

    Every device gets the rows that the mesh does not divide, and the step splits them unevenly.
    """
    if batch_size(batch) == 0:
        raise ValueError("A training batch has no rows. Leave it out.")
    if batch_size(batch) % placement.mesh.shape["data"]:
        return jax.tree.map(lambda x: put(x, placement.replicated), batch)
    _, num_shards = placement.data_shard
    if num_shards == 1:
        return placement.shard_batch(batch)
    return jax.tree.map(
        lambda x: put(x, placement.batch_sharding if x.shape else placement.replicated), batch
    )


def _other_epochs(reason: str) -> ValueError:
    return ValueError(
        f"The run cannot go on in its epochs, since {reason} It would skip examples that it has "
        "never read. Restore what it trained on, or start a run in a new MODEL_DIR, with this one "
        "as its INITIAL_CHECKPOINT_PATH."
    )
