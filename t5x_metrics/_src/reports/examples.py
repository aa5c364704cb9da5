"""The examples that a report shows: the worst, and those on which two runs disagree."""

import contextlib
import heapq
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from t5x_metrics._src.reports.evaluations import Evaluation, NotMeasurable
from t5x_metrics._src.reports.pairing import Paired
from t5x_metrics._src.runs.reading import Example
from t5x_metrics._src.scoring.labels import squeeze
from t5x_metrics._src.scoring.resampling import SEED, Mean
from t5x_metrics._src.scoring.text_metric import TextMetric
from t5x_metrics._src.scoring.words import word_f1
from t5x_metrics._src.writers.format import name_in_table

_MOST_SHOWN = 10


class Wins(NamedTuple):
    """The examples on which one run does better, and some of them in A and in B."""

    number: int
    shown: list[tuple[Example, Example]]


class Disagreements(NamedTuple):
    judged_by: str
    of_a: Wins
    of_b: Wins


def worst(evaluation: Evaluation) -> list[Example]:
    """The wrong predictions that share the fewest words with their target; ties go by score.

    Without predictions, those are the lowest scores.
    """
    means = _means(evaluation).values()
    outcomes = next((values for metric, values in means if metric.is_proportion), None)

    def distinct_wrong() -> Iterator[Example]:
        seen = set()
        for number, row in enumerate(evaluation.rows()):
            example = evaluation.shown(row)
            is_right = _is_a_reference(example) if outcomes is None else outcomes[number] > 0
            key = hash((example.input, example.target, example.prediction))
            if not is_right and key not in seen:
                seen.add(key)
                yield example

    return heapq.nsmallest(_MOST_SHOWN, distinct_wrong(), key=_merit)


def disagreements(pairs: Paired, b_index: int) -> Disagreements:
    """Of the first evaluation, which is A, and another. The widest gaps are shown."""
    a, b, order = pairs.evaluations[0], pairs.evaluations[b_index], pairs.orders[b_index]
    judged_by, (merits_a, merits_b) = _merits([a, b])
    gains = merits_b[order] - merits_a
    # Ties are drawn by lot, since a file's first rows are often all of one kind.
    lots = np.random.default_rng(SEED).random(len(gains))

    def wins(margins: np.ndarray) -> Wins:
        number = int(np.count_nonzero(margins > 0))
        widest = np.lexsort([lots, -margins])[: min(number, _MOST_SHOWN)]
        in_a, in_b = a.examples(widest.tolist()), b.examples(order[widest].tolist())
        return Wins(number, [(in_a[row], in_b[order[row]]) for row in widest])

    return Disagreements(judged_by, wins(-gains), wins(gains))


def _merits(evaluations: Sequence[Evaluation]) -> tuple[str, list[np.ndarray]]:
    """What judges single examples in all, and its value for each, higher being better."""
    means = [_means(evaluation) for evaluation in evaluations]
    for tag, (metric, _) in means[0].items():
        if all(tag in own for own in means):
            sign = 1 if metric.higher_is_better else -1
            return name_in_table(tag, of_answers=True), [sign * own[tag][1] for own in means]
    predicted = all("prediction" in next(evaluation.rows()) for evaluation in evaluations)
    part = 0 if predicted else 1
    merits = [
        np.fromiter((_merit(Example.of(row))[part] for row in evaluation.rows()), np.float64)
        for evaluation in evaluations
    ]
    return "the words shared with the target" if predicted else "the score", merits


def _means(evaluation: Evaluation) -> dict[str, tuple[TextMetric, np.ndarray]]:
    """The logged metrics that have a value for each example: right or wrong first, scores last."""
    means = {}
    for tag in evaluation.tags:
        with contextlib.suppress(NotMeasurable):
            metric, statistics = evaluation.measured(tag)
            if isinstance(measure := metric.reducer(statistics), Mean):
                means[tag] = metric, measure.values

    def rank(tag: str) -> tuple[bool, bool]:
        metric, _ = means[tag]
        return not metric.is_proportion, metric.needs == "score"

    return {tag: means[tag] for tag in sorted(means, key=rank)}


def _is_a_reference(example: Example) -> bool:
    references = map(squeeze, example.references)
    return example.prediction is not None and squeeze(example.prediction) in references


def _merit(example: Example) -> tuple[float, float]:
    overlap = 0.0
    if example.prediction is not None:
        overlap = max(word_f1(reference, example.prediction) for reference in example.references)
    score = 0.0 if example.score is None else example.score
    return overlap, -math.inf if math.isnan(score) else score
