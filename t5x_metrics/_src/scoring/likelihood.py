"""Metrics of the log-likelihoods that a model gives, as lm-evaluation-harness defines them."""

import math
from collections.abc import Callable

import numpy as np

from t5x_metrics._src.scoring.resampling import Measure, totals_of
from t5x_metrics._src.scoring.text_metric import Reducer, Row, TextMetric, mean, references


def of_loss_per_unit(function: Callable[[float], float]) -> Reducer:
    """Units are summed over the whole set, so a long target weighs more than a short one."""

    def reducer(statistics: np.ndarray) -> Measure:
        totals = totals_of(statistics)

        def measure(counts: np.ndarray) -> float:
            score, units = totals(counts)
            with np.errstate(over="ignore"):
                return float(function(-score / units)) if units else math.nan

        return measure

    return reducer


def token_counts(statistics: np.ndarray) -> np.ndarray:
    """Takes the row statistics of `PERPLEXITY`."""
    return statistics[:, 1]


def _score_and_bytes(row: Row) -> list[float]:
    # EXTRACT shortens the target, but the model scored all of it.
    text = row.get("input", {}).get("targets_pretokenized", references(row)[0])
    return [float(row["score"]), len(text.encode())]


def _is_right_per_character(row: Row) -> list[float]:
    choices = row["choices"]
    scores = np.array([float(score) for score in row["choice_scores"]])
    if np.isnan(scores).any():
        raise ValueError(f"`accuracy_norm` cannot rank the choices {choices}: a score is NaN.")
    per_character = scores / [max(1, len(choice)) for choice in choices]
    likeliest = {choices[index] for index in np.flatnonzero(per_character == per_character.max())}
    return [100 * (likeliest == {choices[row["right_choice"]]})]  # A tie is no answer.


LOG_LIKELIHOOD = TextMetric(
    "score", lambda row: [float(row["score"])], mean, higher_is_better=True, bounds=(-math.inf, 0)
)
PERPLEXITY = TextMetric(
    needs="score",
    row_statistics=lambda row: [float(row["score"]), row["scored_tokens"]],
    reducer=of_loss_per_unit(np.exp),
    higher_is_better=False,
    bounds=(1, math.inf),
    is_exponential=True,
    also_reads=["scored_tokens"],
)
EXAMPLE_PERPLEXITY = TextMetric(
    needs="score",
    row_statistics=lambda row: [float(row["score"]), 1],
    reducer=of_loss_per_unit(np.exp),
    higher_is_better=False,
    bounds=(1, math.inf),
    is_exponential=True,
)
BITS_PER_BYTE = TextMetric(
    needs="score",
    row_statistics=_score_and_bytes,
    reducer=of_loss_per_unit(lambda nats: nats / math.log(2)),
    higher_is_better=False,
    bounds=(0, math.inf),
)
GREEDY_ACCURACY = TextMetric(
    needs="is_greedy",
    row_statistics=lambda row: [100 * row["is_greedy"]],
    reducer=mean,
    higher_is_better=True,
    is_proportion=True,
)
ACCURACY_NORM = TextMetric(
    needs="choice_scores",
    row_statistics=_is_right_per_character,
    reducer=mean,
    higher_is_better=True,
    is_proportion=True,
    also_reads=["choices", "right_choice"],
)
