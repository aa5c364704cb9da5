"""Measures text metrics in one pass over example rows, and keeps only numbers of each."""

import logging
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from t5x_metrics._src.scoring import intervals
from t5x_metrics._src.scoring.estimates import Estimate
from t5x_metrics._src.scoring.extraction import NO_MATCH
from t5x_metrics._src.scoring.grouping import Subset
from t5x_metrics._src.scoring.labels import INVALID_LABELS
from t5x_metrics._src.scoring.text_metric import CUT, Invalid, PackedStatistics, TextMetric

_logger = logging.getLogger(__name__)
_MOST_QUOTES = 1000
_QUOTE_LENGTH = 60
_USUAL_SHARE = 0.1  # Of invalid predictions. More may well mean a wrong template or pattern.


class Tally:
    """With `labels`, predictions that are none of them are counted, whatever the metrics."""

    def __init__(self, metrics: Mapping[str, TextMetric], labels: Collection[str] = ()) -> None:
        self._metrics = metrics
        self._labels = labels
        self._statistics = {name: metric.empty_statistics() for name, metric in metrics.items()}
        kinds = [NO_MATCH, INVALID_LABELS] if labels else [NO_MATCH]
        kinds += [metric.invalid for metric in metrics.values() if metric.invalid]
        kinds.append(CUT)
        self._invalid = {kind: PackedStatistics(kind.row_statistics) for kind in kinds}
        # Only the last row settles what is invalid, so the first distinct predictions are kept
        # for the warning to quote, each with its row.
        self._quotes: dict[str, int] = {}
        self.size = 0

    def add(self, row: Mapping[str, Any]) -> None:
        for statistics in self._statistics.values():
            statistics.add(row)
        for kind, statistics in self._invalid.items():
            if kind.needs in row:
                statistics.add(row)
        if "prediction" in row and len(self._quotes) < _MOST_QUOTES:
            text = row["prediction"] if row.get("matched", True) else row["output"]
            self._quotes.setdefault(str(text)[:_QUOTE_LENGTH], self.size)
        self.size += 1

    def estimates(self, subset: Subset) -> dict[str, Estimate]:
        """The metrics and, on all examples, the counts of invalid predictions if there are any."""
        found = {
            name: intervals.estimate(metric, self._statistics[name].to_array(), subset)
            for name, metric in self._metrics.items()
        }
        if subset.slice is not None:
            return found
        for kind, statistics in self._invalid.items():
            if statistics.size == self.size:
                found[kind.tag] = Estimate(self._count(kind, statistics.to_array()))
        return found

    def _count(self, kind: Invalid, statistics: np.ndarray) -> int:
        is_invalid = kind.find(statistics, self._labels)
        count = int(is_invalid.sum())
        if count and kind.warning:
            quotes = [text for text, row in self._quotes.items() if is_invalid[row]]
            level = logging.WARNING if count > _USUAL_SHARE * self.size else logging.INFO
            _logger.log(level, kind.warning, count, f", such as {quotes[0]!r}" if quotes else "")
        return count
