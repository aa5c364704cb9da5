"""Numbers that are written as text: their equality, and their correlations as SciPy has them."""

import decimal
import functools
import math
import re
from collections.abc import Callable

import numpy as np

from t5x_metrics._src.scoring.resampling import Measure, dot
from t5x_metrics._src.scoring.text_metric import (
    Invalid,
    Misfits,
    Reducer,
    TargetCheck,
    TextMetric,
    best_of_references,
    mean,
    of_one_reference,
)

# A comma only sets thousands apart, since 1,5 and 15 are different answers.
_AMOUNT = re.compile(
    r"([-+]?[$€£]?|[$€£][-+])"
    r"((?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,4})?)[.,]?"
)


def amount_in(text: str) -> decimal.Decimal | None:
    """A number as an answer gives it, with all its digits.

    >>> amount_in("$1,000.") == amount_in("1000.0"), amount_in("1,5")
    (True, None)
    """
    found = _AMOUNT.fullmatch(text.strip().replace("\N{MINUS SIGN}", "-"))
    return decimal.Decimal(found[1].strip("$€£") + found[2].replace(",", "")) if found else None


def _is_same_amount(target: str, prediction: str) -> bool:
    amount = amount_in(prediction)
    return amount is not None and amount == amount_in(target)


def _number(text: str) -> float:
    """NaN for a text that is no finite number."""
    try:
        number = float(text)
    except ValueError:
        amount = amount_in(text)
        number = math.nan if amount is None else float(amount)
    return number if math.isfinite(number) else math.nan


def _numbers(target: str, prediction: str) -> list[float]:
    return [_number(target), _number(prediction)]


def _require_numbers(need: str, misfits: Misfits) -> None:
    if misfits.number:
        raise ValueError(
            f"{need} numbers, and {misfits.number} of {misfits.total} targets are none, such as "
            f"{misfits.examples[0][:60]!r}. Mend TARGET_TEMPLATE, EXTRACT or those rows, or choose "
            "other METRICS."
        )


def _pearson(numbers: np.ndarray) -> Measure:
    targets, predictions = _fill_invalid(numbers)
    return lambda counts: _correlation(targets, predictions, counts)


def _spearman(numbers: np.ndarray) -> Measure:
    targets, predictions = _fill_invalid(numbers)
    target_ranks, predicted_ranks = _ranks(targets), _ranks(predictions)
    return lambda counts: _correlation(target_ranks(counts), predicted_ranks(counts), counts)


def _fill_invalid(numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    targets, predictions = numbers.T
    if np.isnan(targets).any():
        raise ValueError("`pearson` and `spearman` need numbers, and some targets are none.")
    # The guess that knows nothing. Leaving such rows out would reward skipping the hard ones.
    mean_target = math.fsum(targets) / len(targets)
    return targets, np.where(np.isnan(predictions), mean_target, predictions)


def _ranks(values: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """From counts to each example's rank, where ties share their mean rank."""
    ids = np.unique_inverse(values).inverse_indices

    def ranks(counts: np.ndarray) -> np.ndarray:
        ties = np.bincount(ids, counts)
        return (ties.cumsum() - ties / 2)[ids]

    return ranks


def _correlation(x: np.ndarray, y: np.ndarray, counts: np.ndarray) -> float:
    drawn = np.flatnonzero(counts)
    weights = counts[drawn] / counts.sum()
    centred = []
    for values in (x[drawn], y[drawn]):
        low, high = values.min(), values.max()
        if low == high:
            return math.nan
        values = (values - low) / (high - low)  # A model may write a number whose square overflows.
        centred.append(values - dot(weights, values))
    a, b = centred
    return 100 * dot(weights, a * b) / math.sqrt(dot(weights, a**2) * dot(weights, b**2))


_ARE_NUMBERS = TargetCheck(
    lambda target: not math.isnan(_number(target)),
    functools.partial(_require_numbers, "`pearson` and `spearman` need"),
)
_INVALID_NUMBERS = Invalid(
    tag="invalid_numbers",
    warning="%d prediction(s) are no number%s. Each counts as the mean target.",
    row_statistics=lambda row: [_number(row["prediction"])],
    find=lambda numbers, labels: np.isnan(numbers[:, 0]),
)


def _metric(reducer: Reducer) -> TextMetric:
    return TextMetric(
        needs="prediction",
        row_statistics=of_one_reference(_numbers),
        reducer=reducer,
        higher_is_better=True,
        target_checks=[_ARE_NUMBERS],
        invalid=_INVALID_NUMBERS,
        takes_references=False,
        bounds=(-100, 100),
    )


PEARSON = _metric(_pearson)
SPEARMAN = _metric(_spearman)
NUMERIC_ACCURACY = TextMetric(
    needs="prediction",
    row_statistics=best_of_references(_is_same_amount),
    reducer=mean,
    higher_is_better=True,
    target_checks=[
        TargetCheck(
            lambda target: amount_in(target) is not None,
            functools.partial(_require_numbers, "`numeric_accuracy` needs"),
        )
    ],
    invalid=Invalid(
        tag="invalid_answers",
        warning="%d prediction(s) are no number%s. Each counts as wrong.",
        row_statistics=lambda row: [
            row.get("matched", True) and amount_in(row["prediction"]) is None
        ],
        find=lambda is_invalid, labels: is_invalid[:, 0] == 1,
    ),
    is_proportion=True,
)
