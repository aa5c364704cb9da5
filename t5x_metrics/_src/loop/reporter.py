"""Takes a run's summaries to its writers and to the screen, off the training thread."""

import collections
import concurrent.futures
import itertools
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import clu.values
import jax
from etils import epath

from t5x_metrics._src.base.console import print_all, print_line, print_table
from t5x_metrics._src.base.json_lines import read_rows
from t5x_metrics._src.loop.progress import EPOCHS, EXAMPLES
from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.runs.layout import TRAIN, examples_file
from t5x_metrics._src.runs.logs import RunLogs
from t5x_metrics._src.writers.format import (
    Logged,
    format_number,
    results_printout,
    scalars_of,
    shorten,
)

_logger = logging.getLogger(__name__)
T = TypeVar("T")
_MAX_PENDING = 64  # Bounds memory where windows end faster than they can be summarised.


class Reporter:
    def __init__(self, logs: RunLogs) -> None:
        self._logs = logs
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "Reporter")
        self._pending: collections.deque[concurrent.futures.Future[Any]] = collections.deque()
        self._first: dict[str, tuple[int, Summary]] = {}
        self._warned = False
        self.latest: dict[str, tuple[int, Summary]] = {}
        self.note = ""

    def report_window(
        self,
        step: int,
        summary: concurrent.futures.Future[Summary],
        read_seen: Callable[[], Mapping[str, float]] = dict,
    ) -> concurrent.futures.Future[Summary]:
        """Returns a future of the whole summary that is done once the writers have it."""

        def write() -> Summary:
            whole = dict(summary.result())
            for tag, value in read_seen().items():
                whole.setdefault(tag, clu.values.Scalar(value))  # The model's own tag wins.
            return self._write_window(step, whole)

        return self._submit(write)

    def report_seconds(self, step: int, seconds: Mapping[str, float]) -> None:
        values = {f"timing/{name}_seconds": value for name, value in seconds.items()}
        self._submit(lambda: self._logs.write(TRAIN, step, values))

    def remember(self, collection: str, step: int, summary: Summary) -> None:
        self.latest[collection] = step, summary
        if collection != TRAIN:
            self._first.setdefault(collection, (step, summary))

    def wait(self) -> None:
        while self._pending:
            self._pending.popleft().result()

    def flush_writers(self) -> None:
        """Returns when they have stored all that they were given. Any thread may call it."""
        self._logs.flush()

    def print_results(self) -> None:
        """Prints the first and the latest evaluation side by side."""
        latest, first = (
            [Logged(name, step, scalars_of(summary)) for name, (step, summary) in own.items()]
            for own in (self.latest, self._first)
        )
        print_all(results_printout(latest, first))

    def _submit(self, job: Callable[[], T]) -> concurrent.futures.Future[T]:
        """Also raises what an earlier job has raised."""
        future = self._thread.submit(job)
        self._pending.append(future)
        while self._pending and (self._pending[0].done() or len(self._pending) > _MAX_PENDING):
            self._pending.popleft().result()
        return future

    def _write_window(self, step: int, summary: Summary) -> Summary:
        self._logs.write(TRAIN, step, summary)
        self.remember(TRAIN, step, summary)
        self.note = _progress_note(summary)
        self._warn_of_non_finite_steps(summary)
        return summary

    def _warn_of_non_finite_steps(self, summary: Summary) -> None:
        found = {
            tag.removeprefix("non_finite/"): value.value
            for tag, value in summary.items()
            if tag.startswith("non_finite/")
        }
        is_guarded = "most_in_a_row" in found
        # Without a guard every later step is bad too, and saying so again would hide the first.
        if not found.get("count") or (self._warned and not is_guarded):
            return
        self._warned = True
        _logger.warning(
            "Step %d was not finite, in %s. %d such step(s) in this window were %s.",
            found["first_step"],
            found.get("first_parameter", "the loss or the model's state"),
            found["count"],
            "skipped" if is_guarded else "applied; NonFiniteGuard would skip them",
        )


def _progress_note(summary: Summary) -> str:
    """What the progress bar shows of the latest window."""
    parts, numbers = [], scalars_of(summary)
    if EPOCHS in numbers:
        parts.append(f"epoch {numbers[EPOCHS]:.2f}")
    if EXAMPLES in numbers:
        parts.append(f"{numbers[EXAMPLES]:,.0f} examples")
    if "loss" in numbers:
        parts.append(f"loss {format_number(numbers['loss'])}")
    if "timing/steps_per_second" in numbers:
        parts.append(f"{format_number(numbers['timing/steps_per_second'])} steps/s")
    return "  ".join(parts)


def print_samples(folder: epath.Path, tasks: Sequence[str], step: int) -> None:
    if jax.process_index() != 0:
        return
    rows = []
    for task in tasks[:4]:
        for row in itertools.islice(read_rows(examples_file(folder, task, step)), 4):
            if "prediction" in row:
                shown = row["input"].get("inputs_pretokenized", ""), row.get("target", "")
                cells = map(str, (*shown, row["prediction"]))
                rows.append([shorten(" ".join(cell.split()), 56) for cell in cells])
    if any(row[0] for row in rows):
        print_table(["input", "target", "prediction"], rows)
    elif rows:  # `score` needs no inputs.
        print_table(["target", "prediction"], [row[1:] for row in rows])
    print_line(f"Results are in {folder}.")
