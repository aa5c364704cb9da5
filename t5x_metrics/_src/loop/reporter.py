"""Takes a run's summaries to its writers and to the screen, off the training thread."""

import collections
import concurrent.futures
import logging
from collections.abc import Mapping
from typing import Any

import clu.values

from t5x_metrics._src.base.console import print_line, print_table
from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.runs.layout import INFERENCE_EVAL, TRAIN
from t5x_metrics._src.runs.logs import RunLogs
from t5x_metrics._src.scoring.estimates import from_tags
from t5x_metrics._src.writers.format import (
    explain_intervals,
    format_estimate,
    format_number,
    is_headline,
)

_logger = logging.getLogger(__name__)
_MAX_PENDING = 64  # Bounds memory where windows end faster than they can be summarised.


class Reporter:
    def __init__(self, logs: RunLogs) -> None:
        self._logs = logs
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "Reporter")
        self._pending: collections.deque[concurrent.futures.Future[None]] = collections.deque()
        self._first: dict[str, tuple[int, Summary]] = {}
        self._warned = False
        self.latest: dict[str, tuple[int, Summary]] = {}
        self.note = ""

    def report_window(
        self, step: int, summary: concurrent.futures.Future[Summary]
    ) -> concurrent.futures.Future[Summary]:
        """Returns a future of the summary that is done once the writers have it."""
        return self._submit(lambda: self._write_window(step, summary.result()))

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

    def flush(self) -> None:
        """Returns when the writers have stored all that was reported."""
        self.wait()
        self._logs.flush()

    def print_results(self) -> None:
        """Prints the first and the latest evaluation side by side."""
        results: dict[tuple[str, str], dict[int, str]] = collections.defaultdict(dict)
        shown = []
        for collection, (step, summary) in [*self.latest.items(), *self._first.items()]:
            shows_all = collection.startswith(INFERENCE_EVAL)
            scalars = {t: v.value for t, v in summary.items() if isinstance(v, clu.values.Scalar)}
            for tag, estimate in from_tags(scalars).items():
                if shows_all or is_headline(tag):
                    results[collection, tag][step] = format_estimate(estimate)
                    shown.append(estimate)
        steps = sorted({step for by_step in results.values() for step in by_step})
        rows = [[*key, *(by_step.get(s, "") for s in steps)] for key, by_step in results.items()]
        if rows:
            print_table(["results", "metric", *(f"step {step}" for step in steps)], rows)
        for line in explain_intervals(shown):
            print_line(line)

    def _submit(self, job: Any) -> concurrent.futures.Future[Any]:
        self._pending.append(future := self._thread.submit(job))
        while self._pending and (self._pending[0].done() or len(self._pending) > _MAX_PENDING):
            self._pending.popleft().result()
        return future

    def _write_window(self, step: int, summary: Summary) -> Summary:
        self._logs.write(TRAIN, step, summary)
        self.remember(TRAIN, step, summary)
        shown = {"loss {}": "loss", "{} steps/s": "timing/steps_per_second"}
        parts = [
            f.format(format_number(summary[t].value)) for f, t in shown.items() if t in summary
        ]
        self.note = "  ".join(parts)
        bad = {tag[11:]: v.value for tag, v in summary.items() if tag.startswith("non_finite/")}
        # Without a guard every later step is bad too, and saying so again would hide the first.
        if bad.get("count") and ("most_in_a_row" in bad or not self._warned):
            self._warned = True
            _logger.warning(
                "Step %d was not finite, in %s. %d such step(s) in this window were %s.",
                bad["first_step"],
                bad.get("first_parameter", "the loss or the model's state"),
                bad["count"],
                "skipped" if "most_in_a_row" in bad else "applied; NonFiniteGuard would skip them",
            )
        return summary
