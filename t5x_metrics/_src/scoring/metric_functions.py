"""seqio metric functions by name, with intervals. Shares are in percent, as T5's are."""

import functools
import logging
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from t5x_metrics._src.scoring import bootstrap, by_name
from t5x_metrics._src.scoring.labels import invalid_labels
from t5x_metrics._src.scoring.numbers import invalid_numbers
from t5x_metrics._src.scoring.own_functions import MetricFn, with_intervals

_logger = logging.getLogger(__name__)
Metrics = Sequence[str | MetricFn] | str


def metric_fns(metrics: Metrics, labels: Collection[str] = ()) -> list[MetricFn]:
    """With `labels`, predictions that are none of them are counted, whatever the metrics."""
    names, own = _split(metrics)
    scored = [name for name in names if by_name.output_of(name) == "score"]
    predicted = [name for name in names if name not in scored]
    warn_once = functools.cache(_logger.warning)

    # seqio predicts or scores only for a function that asks; these two get both into every row.
    # They measure all the names, since seqio decodes the predictions anew for each function.
    def _ask_for_predictions(targets: Sequence[str], predictions: Any) -> dict[str, float]:
        if len(targets) < bootstrap.FEW_EXAMPLES:
            warn_once("With only %d evaluation example(s), intervals are too narrow.", len(targets))
        values = _measure(predicted, targets, predictions)
        if labels or any(map(by_name.reads_labels, names)):
            invalid = invalid_labels([*labels, *targets], predictions)
            values[by_name.INVALID_LABELS] = _count(invalid, "label", "wrong")
        if any(map(by_name.reads_numbers, names)):
            invalid = invalid_numbers(predictions)
            values[by_name.INVALID_NUMBERS] = _count(invalid, "number", "the mean target")
        return values

    def _ask_for_scores(targets: Sequence[str], scores: Any) -> dict[str, float]:
        return _measure(scored, targets, scores)

    return [_ask_for_predictions, _ask_for_scores, *map(with_intervals, own)]


def check_targets(metrics: Metrics, targets: Sequence[str]) -> None:
    """Raises before training what would else show only at the first evaluation."""
    for name in _split(metrics)[0]:
        by_name.require_fit(name, targets)


def _split(metrics: Metrics) -> tuple[list[str], list[MetricFn]]:
    chosen = [metrics] if isinstance(metrics, str) else metrics
    own = dict.fromkeys(metric for metric in chosen if callable(metric))
    return by_name.expand(metric for metric in chosen if not callable(metric)), list(own)


def _measure(names: Sequence[str], targets: Sequence[str], outputs: Any) -> dict[str, float]:
    values = {}
    for name in names:
        metric = by_name.find(name)
        assert metric
        measure = metric(targets, outputs)
        values[name] = measure(np.ones(len(targets)))
        interval = bootstrap.interval(measure, len(targets))
        values.update(zip(bootstrap.interval_tags(name), interval, strict=True))
    return values


def _count(invalid: Sequence[str], kind: str, counts_as: str) -> int:
    if invalid:
        _logger.warning(
            "%d prediction(s) are no %s, such as %r. Each counts as %s.",
            *(len(invalid), kind, invalid[0][:60], counts_as),
        )
    return len(invalid)
