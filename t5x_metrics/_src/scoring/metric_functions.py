"""The same metrics as a `Scorer`'s, as the metric functions of a seqio task."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

from t5x_metrics._src.scoring.estimates import to_tags
from t5x_metrics._src.scoring.grouping import Subset
from t5x_metrics._src.scoring.own_functions import MetricFn
from t5x_metrics._src.scoring.scorer import Metrics, Scorer
from t5x_metrics._src.scoring.tally import Tally

_FIELDS = ("prediction", "score")


def metric_fns(
    metrics: Metrics, labels: Collection[str] = (), offered: Collection[str] = _FIELDS
) -> list[MetricFn]:
    """They ask for the fields that the metrics need, and for those `offered` to every row.

    With `labels`, predictions that are none of them are counted, whatever the metrics.
    """
    scorer = Scorer(metrics)
    for name, metric in scorer.named.items():
        if lacking := set(metric.fields) - {"target", *_FIELDS}:
            raise ValueError(
                f"`{name}` reads {sorted(lacking)}, which seqio's evaluator does not give. Choose "
                "other metrics, or evaluate the file with `t5x-metrics eval`."
            )

    def measure(field: str, targets: Sequence[str], outputs: Iterable[Any]) -> dict[str, float]:
        readers = {name: metric for name, metric in scorer.named.items() if metric.needs == field}
        tally = Tally(readers, labels)
        for target, output in zip(targets, outputs, strict=True):
            tally.add({"target": target, field: output})
        return to_tags(tally.estimates(Subset.plain(tally.size)))

    # seqio predicts or scores only for a function that asks, by the names of its parameters.
    # They measure all the names, since seqio decodes the predictions anew for each function.
    def of_predictions(targets: Sequence[str], predictions: Sequence[str]) -> dict[str, float]:
        return measure("prediction", targets, predictions)

    def of_scores(targets: Sequence[str], scores: Iterable[float]) -> dict[str, float]:
        return measure("score", targets, scores)

    of_predictions.directions = of_scores.directions = scorer.directions  # type: ignore[attr-defined]
    by_field: dict[str, MetricFn] = {"prediction": of_predictions, "score": of_scores}
    asked = [by_field[field] for field in _FIELDS if field in scorer.needs or field in offered]
    return [*asked, *(function.for_seqio() for function in scorer.functions)]
