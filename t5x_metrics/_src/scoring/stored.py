"""Metrics of values that were computed once, and that each row holds under `metrics`.

The folder says how they add up, so reading it needs neither a user's scorer nor lm-eval.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from t5x_metrics._src.scoring import labels, likelihood, translation
from t5x_metrics._src.scoring.resampling import Measure
from t5x_metrics._src.scoring.text_metric import ANY_NUMBER, STORED, Row, TextMetric, mean

# Their keys in a row of `<task>-metrics.jsonl`. The second has each tag's scorer's version.
DECLARED, VERSIONS = "stored_metrics", "scorer_versions"


def _as_fraction(metric: TextMetric) -> TextMetric:
    def reducer(statistics: np.ndarray) -> Measure:
        in_percent = metric.reducer(statistics)
        return lambda counts: float(np.nan_to_num(in_percent(counts))) / 100

    return dataclasses.replace(metric, reducer=reducer, bounds=(metric.bounds[0] / 100, 1))


def _labels(item: Any) -> Row:
    target, prediction = (each if isinstance(each, str) else str(float(each)) for each in item)
    return {"target": target, "prediction": prediction}


def _texts(item: Any) -> Row:
    target, prediction = item
    return {
        "target": target,
        "prediction": prediction if isinstance(prediction, str) else prediction[0],
    }


def _squared_error(item: Any) -> Row:
    right, shares = item
    return {"value": np.sum((np.array(shares, float) - np.eye(len(shares))[right]) ** 2)}


def _with_units(item: Any) -> Row:
    return {"score": item[0], "scored_tokens": item[1]}


def _of_units(metric: TextMetric) -> TextMetric:
    return dataclasses.replace(metric, row_statistics=likelihood.PERPLEXITY.row_statistics)


_MEAN = TextMetric("prediction", lambda row: [float(row["value"])], mean, True, bounds=ANY_NUMBER)
_RATIO = dataclasses.replace(_MEAN, reducer=likelihood.of_loss_per_unit(np.negative))
# By lm-eval's names, and on its scale: a metric, and what makes its row of a stored value.
AGGREGATIONS: dict[str, tuple[TextMetric, Callable[[Any], Row]]] = {
    "mean": (_MEAN, lambda item: {"value": item}),
    "weighted_mean": (_of_units(_RATIO), _with_units),
    "pooled_mean": (_of_units(_RATIO), lambda item: _with_units([sum(item), len(item)])),
    "perplexity": (likelihood.EXAMPLE_PERPLEXITY, lambda item: {"score": item}),
    "weighted_perplexity": (likelihood.PERPLEXITY, _with_units),
    "bits_per_byte": (_of_units(likelihood.BITS_PER_BYTE), _with_units),
    "brier_score": (dataclasses.replace(_MEAN, bounds=(0, 2)), _squared_error),
    "f1": (_as_fraction(labels.f1_of("1.0")), _labels),
    "matthews_corrcoef": (_as_fraction(labels.MATTHEWS), _labels),
    "bleu": (translation.BLEU_13A, _texts),
    "chrf": (translation.CHRF, _texts),
    "chrf++": (translation.CHRF_WITH_WORDS, _texts),
    "ter": (translation.TER, _texts),
}


class Stored(NamedTuple):
    """Declares a metric that is not in the table of names.

    Attributes:
      aggregation: of `AGGREGATIONS`. With `None` the rows do not give it, so it has no interval.
      better: "higher", "lower", or `None` if nobody has said.
      bounds: its least and its greatest possible value, if the aggregation does not tell.

    >>> rows = [{"metrics": {"length": 3}}, {"metrics": {"length": 4}}]
    >>> Stored().metric("length").measure(rows)(np.ones(2))
    3.5
    """

    aggregation: str | None = "mean"
    better: str | None = None
    bounds: tuple[float, float] | None = None

    def metric(self, tag: str) -> TextMetric | None:
        if self.aggregation not in AGGREGATIONS:
            return None
        metric, to_row = AGGREGATIONS[self.aggregation]
        return dataclasses.replace(
            metric,
            needs=STORED,
            row_statistics=lambda row: metric.row_statistics(to_row(row[STORED][tag])),
            higher_is_better=self.better != "lower",
            bounds=self.bounds or metric.bounds,
            needs_target=False,
            takes_references=True,
            target_checks=(),
            invalid=None,
            also_reads=(),
        )


def to_fields(declared: Mapping[str, Stored]) -> dict[str, Any]:
    """What is stored beside the metrics, for `compare`, `table` and `report`."""
    return {DECLARED: {tag: each._asdict() for tag, each in declared.items()}} if declared else {}


def from_fields(fields: Mapping[str, Any]) -> dict[str, Stored]:
    found = fields.get(DECLARED)
    if not isinstance(found, dict):  # A metric may have that name.
        return {}
    return {
        tag: Stored(own["aggregation"], own["better"], _bounds(own["bounds"]))
        for tag, own in found.items()
    }


def versions_in(fields: Mapping[str, Any]) -> dict[str, str]:
    found = fields.get(VERSIONS)
    return found if isinstance(found, dict) else {}


def _bounds(ends: list[Any] | None) -> tuple[float, float] | None:
    return (float(ends[0]), float(ends[1])) if ends else None  # JSON spells infinity as text.
