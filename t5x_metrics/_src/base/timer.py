"""Times finished device work without making the host wait for it."""

import concurrent.futures
import time
from typing import Any

import jax


class WorkTimer:
    """A stopwatch that reads the clock when the device has finished, not at dispatch."""

    def __init__(self) -> None:
        # A thread of its own: anything else queued on it would be counted as work.
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "WorkTimer")
        self._since: float | None = None
        self.seconds = 0.0  # Of the open lap; complete while stopped.

    @property
    def running(self) -> bool:
        return self._since is not None

    def start(self) -> None:
        if self._since is None:
            self._since = time.perf_counter()

    def stop(self, work: Any) -> None:
        """Waits for `work` and stops the clock."""
        self._thread.submit(self._count_until_done, work).result()
        self._since = None

    def lap(self, work: Any) -> concurrent.futures.Future[float]:
        """Ends the lap when `work` is done, and gives its seconds. Returns at once."""

        def end_lap() -> float:
            self._count_until_done(work)
            seconds = self.seconds
            self.seconds = 0.0
            return seconds

        lap = self._thread.submit(end_lap)
        if not self.running:  # Nothing is on the device, and `start` must not overtake the lap.
            lap.result()
        return lap

    def _count_until_done(self, work: Any) -> None:
        jax.block_until_ready(work)
        if self._since is not None:
            now = time.perf_counter()
            self.seconds += now - self._since
            self._since = now
