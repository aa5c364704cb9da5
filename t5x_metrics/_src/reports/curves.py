"""A run's curves, and where its time went."""

import array
import collections
import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from t5x_metrics._src.base.json_lines import read_scalars
from t5x_metrics._src.runs.layout import METRICS, TRAIN
from t5x_metrics._src.runs.reading import Run
from t5x_metrics._src.scoring.estimates import from_tags
from t5x_metrics._src.writers.format import is_headline

MOST_POINTS = 400
_PER_PARAMETER = re.compile(r"weight_\w+/")
_SHOWN_FIRST = ("loss", "accuracy", "learning_rate", "timing/steps_per_second")


class Curve(NamedTuple):
    """A line with a band: its interval, or the range of the values that each point stands for."""

    steps: np.ndarray
    values: np.ndarray
    low: np.ndarray
    high: np.ndarray
    not_finite: np.ndarray  # Steps.


def training_curves(run: Run) -> tuple[dict[str, Curve], dict[str, float]]:
    """Returns the curves by tag, and seconds by activity, from one pass over the log."""
    columns = _columns(read_scalars(run.folder / TRAIN / METRICS))

    def total(name: str) -> float:
        return float(np.nansum(columns[name][1])) if name in columns else 0.0

    waiting = total("timing/data_seconds")
    seconds = {
        "steps": max(0.0, total("timing/seconds") - waiting),
        "waiting for data": waiting,
        "compiling": total("timing/compilation_seconds"),
        "evaluating": total("timing/evaluate_seconds"),
        "saving": total("timing/checkpoint_seconds"),
    }
    return _curves(columns), seconds


def evaluation_curves(run: Run) -> dict[str, Curve]:
    curves = {}
    for kind, tasks in (("", run.inferences), (" (loss evaluation)", run.losses)):
        for task, by_step in tasks.items():
            for tag, curve in _curves(_columns(by_step.items())).items():
                if len(by_step) > 1 and (not kind or is_headline(tag)):
                    curves[f"{task}: {tag}{kind}"] = curve
    return curves


def by_importance(tags: Iterable[str]) -> tuple[list[str], list[str]]:
    """Splits training tags into those to show at once and the details."""
    tags = list(dict.fromkeys(tags))
    first = [tag for tag in _SHOWN_FIRST if tag in tags]
    first += [tag for tag in tags if is_headline(tag) and tag not in first]
    details = [tag for tag in tags if tag not in first]
    return first, sorted(details, key=lambda tag: tag.startswith(("timing/", "total/")))


def _columns(rows: Iterable[tuple[int, Mapping[str, float]]]) -> dict[str, np.ndarray]:
    """By tag: steps, values, low and high ends. Packed as they come, since a log may be long."""
    packed: dict[str, array.array[float]] = collections.defaultdict(lambda: array.array("d"))
    for step, values in rows:
        kept = {tag: value for tag, value in values.items() if not _PER_PARAMETER.match(tag)}
        for tag, (value, interval) in from_tags(kept).items():
            packed[tag].extend((step, value, *(interval or (value, value))))
    return {tag: np.frombuffer(numbers).reshape(-1, 4).T for tag, numbers in packed.items()}


def _curves(columns: Mapping[str, np.ndarray]) -> dict[str, Curve]:
    return {tag: _thinned(*column) for tag, column in columns.items()}


def _thinned(steps: np.ndarray, values: np.ndarray, low: np.ndarray, high: np.ndarray) -> Curve:
    """Averages neighbours, and widens the band to their extremes so that no spike is lost."""
    finite = np.isfinite(values)
    starts = np.arange(0, len(steps), math.ceil(len(steps) / MOST_POINTS))

    def sums(column: np.ndarray) -> np.ndarray:
        return np.add.reduceat(column, starts, dtype=np.float64)

    sizes, good = sums(np.ones(len(steps))), sums(finite)
    middles = sums(steps) / sizes
    return Curve(
        middles,
        sums(np.where(finite, values, 0)) / np.where(good, good, math.nan),
        np.fmin.reduceat(np.where(finite, low, math.nan), starts),
        np.fmax.reduceat(np.where(finite, high, math.nan), starts),
        middles[good < sizes],
    )
