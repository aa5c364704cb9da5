"""Example rows from the samples that lm-eval logs, in memory or in its files. It is not imported.

Our benchmarks and lm-eval's own folders both pass through here, so their rows pair.
"""

import collections
import hashlib
import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from t5x_metrics._src.scoring.stored import AGGREGATIONS, Stored
from t5x_metrics._src.scoring.text_metric import STORED, Row, TextMetric

Sample = Mapping[str, Any]


def task_of(name: str) -> str:
    """A benchmark's name, as one that can name a file.

    >>> task_of("arc_easy"), task_of("wmt14-en-fr"), task_of("../a::b c")
    ('arc_easy', 'wmt14-en-fr', '_._a__b_c')
    """
    return re.sub(r"^\.|[^\w.+-]", "_", name)


def tag_of(key: str) -> str:
    """Of a key in lm-eval's results, which names a metric and its filter.

    >>> tag_of("acc,none"), tag_of("exact_match,strict-match")
    ('acc', 'exact_match,strict-match')
    """
    return key.removesuffix(",none")


def rows_of(samples: Iterable[Sample]) -> list[dict[str, Any]]:
    """One for each document, in their order. lm-eval logs a document once for each filter."""
    rows: dict[int, dict[str, Any]] = {}
    for sample in samples:
        if sample["doc_id"] not in rows:
            rows[sample["doc_id"]] = _row(sample)
        items = {tag_of(f"{name},{sample['filter']}"): sample[name] for name in sample["metrics"]}
        rows[sample["doc_id"]][STORED] |= items
    return [rows[number] for number in sorted(rows)]


def _row(sample: Sample) -> dict[str, Any]:
    requests = sample["arguments"]
    if isinstance(requests, Mapping):  # As a file spells them.
        requests = [list(request.values()) for request in requests.values()]
    row = {
        "input": {"inputs_pretokenized": str(requests[0][0])},
        "target": str(sample["target"]),
        "record_digest": sample.get("doc_hash") or _doc_hash(sample["doc"]),
        "doc_id": sample["doc_id"],
        STORED: {},
    }
    # What a request is shows in its arguments: a text alone, a continuation, or how to decode.
    outputs = [answers[0] for answers in sample["resps"]]
    if len(requests[0]) == 1:
        return row | {"score": float(outputs[0])}
    if not isinstance(requests[0][1], str):
        return row | {"prediction": str(sample["filtered_resps"][0]), "output": str(outputs[0])}
    scores = [float(score) for score, _ in outputs]
    if len(requests) == 1:
        return row | {"score": scores[0]}
    # For mutual information, each choice is scored once more with no context.
    asked = [request for request in requests if request[0] or not requests[0][0]]
    scores = scores[: len(asked)]
    varying = 1 if len({request[1] for request in asked}) > 1 else 0  # WinoGrande's contexts do.
    choices = [request[varying].strip() for request in asked]
    by_number = {str(number): choice for number, choice in enumerate(choices)}
    if varying and row["target"] not in choices:
        row["target"] = by_number.get(str(sample["target"]), row["target"])
    likeliest = choices[max(range(len(scores)), key=scores.__getitem__)]
    return row | {"prediction": likeliest, "choices": choices, "choice_scores": scores}


def _doc_hash(document: Any) -> str:
    """What lm-eval logs from release 0.4.3 on."""
    text = json.dumps(document, indent=2, ensure_ascii=False)
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()


def aggregation_giving(value: float, tag: str, rows: Sequence[Row], named: object) -> str | None:
    """The one that lm-eval has `named`, if it makes that value of the rows.

    A task's own Python function is often a mean too, which only the values can tell.
    """
    is_known = named in [*AGGREGATIONS, "median"]
    for aggregation in [str(named)] if is_known else ["mean", "pooled_mean"]:
        metric = Stored(aggregation).metric(tag)
        if metric and statistics_giving(value, metric, rows) is not None:
            return aggregation
    return None


def statistics_giving(value: float, metric: TextMetric, rows: Sequence[Row]) -> np.ndarray | None:
    """The metric's row statistics, if they make that value."""
    statistics = metric.empty_statistics()
    try:
        for row in rows:
            statistics.add(row)
        found = metric.reducer(statistics.to_array())(np.ones(len(rows))) if rows else math.nan
    except (IndexError, KeyError, TypeError, ValueError):
        return None
    is_same = math.isclose(found, value, rel_tol=1e-6, abs_tol=1e-9)
    return statistics.to_array() if is_same else None


def of_group(
    leaves: Mapping[str, tuple[Sequence[Row], Mapping[str, Stored]]], by_size: Mapping[str, bool]
) -> tuple[Iterator[Row], dict[str, Stored]]:
    """A group's rows, which are those of its tasks in turn, and its metrics.

    Only a mean of means gets an aggregation, and so an interval and a test.

    Args:
      leaves: the rows and metrics of each task below it, at any depth.
      by_size: for each of its tags, whether a task weighs as much as it has examples.
    """
    declared = {}
    weights: dict[str, dict[str, float]] = collections.defaultdict(dict)
    for tag, is_by_size in by_size.items():
        own = {name: metrics[tag] for name, (_, metrics) in leaves.items() if tag in metrics}
        directions = {each.better for each in own.values()}
        better = directions.pop() if len(directions) == 1 else None
        aggregation = None
        is_in_all = all(tag in row[STORED] for name in own for row in leaves[name][0])
        if is_in_all and {each.aggregation for each in own.values()} == {"mean"}:
            for name, (rows, _) in leaves.items():
                weights[tag][name] = 0 if name not in own else 1 if is_by_size else 1 / len(rows)
            aggregation = "mean" if len(set(weights[tag].values())) == 1 else "weighted_mean"
        declared[tag] = Stored(aggregation, better)

    def item(row: Row, tag: str, weight: float) -> Any:
        if declared[tag].aggregation == "mean":
            return row[STORED][tag]
        return [weight * float(row[STORED][tag]) if weight else 0, weight]

    def all_rows() -> Iterator[Row]:
        for name in sorted(leaves):
            for row in leaves[name][0]:
                yield {
                    **row,
                    "record_digest": f"{name}/{row['record_digest']}",
                    "columns": {"task": name},
                    STORED: {tag: item(row, tag, own[name]) for tag, own in weights.items()},
                }

    return all_rows(), declared
