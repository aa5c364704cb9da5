"""Intervals for a user's own metric function, by calling it on each resample."""

import functools
import inspect
import logging
import math
import time
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from t5x_metrics._src.scoring import bootstrap

_logger = logging.getLogger(__name__)
_MOST_SECONDS = 60
_BY_EXAMPLE = ("targets", "predictions", "scores", "aux_values")
MetricFn = Callable[..., dict[str, Any]]


def with_intervals(function: MetricFn) -> MetricFn:
    signature = inspect.signature(function)
    warn_once = functools.cache(_logger.warning)

    @functools.wraps(function)  # seqio reads the names of the parameters.
    def measured(*args: Any, **kwargs: Any) -> dict[str, Any]:
        arguments = signature.bind(*args, **kwargs).arguments
        results = function(*args, **kwargs)
        values, size = _scalars(results), len(arguments["targets"])
        again = functools.partial(_call_on, function, arguments)

        # A function that looks things up by position would get a wrong interval without a sign.
        start = time.perf_counter()
        shuffled = again(np.random.default_rng(0).permutation(size))
        is_slow = (time.perf_counter() - start) * bootstrap.RESAMPLES > _MOST_SECONDS
        usable = []
        for tag, value in values.items():
            if not math.isfinite(value):
                continue
            if not math.isclose(value, shuffled.get(tag, math.nan), rel_tol=1e-4, abs_tol=1e-9):
                warn_once("`%s` gets no interval: it depends on the order of the examples.", tag)
            elif is_slow:
                warn_once("`%s` gets no interval: resampling would take over a minute.", tag)
            else:
                usable.append(tag)

        draws = bootstrap.resamples(size) if usable else []
        resampled = [again(np.repeat(np.arange(size), counts.astype(int))) for counts in draws]
        intervals = dict.fromkeys(values, bootstrap.Interval())
        for tag in usable:
            intervals[tag] = bootstrap.interval_of([row.get(tag, math.nan) for row in resampled])
        ends: dict[str, float] = {}
        for tag, interval in intervals.items():
            ends.update(zip(bootstrap.interval_tags(tag), interval, strict=True))
        return {**results, **ends, **results}  # A function's own intervals win.

    return measured


def _call_on(
    function: MetricFn, arguments: Mapping[str, Any], indices: np.ndarray
) -> dict[str, float]:
    try:
        taken = {k: _take(v, indices) if k in _BY_EXAMPLE else v for k, v in arguments.items()}
        with warnings.catch_warnings(action="ignore"):
            return _scalars(function(**taken))
    except Exception:  # Such as an AUC on a resample with one class: it is undefined there.
        return {}


def _take(values: Any, indices: np.ndarray) -> Any:
    if isinstance(values, Mapping):
        return {key: _take(part, indices) for key, part in values.items()}
    return values[indices] if hasattr(values, "shape") else [values[i] for i in indices.tolist()]


def _scalars(results: Mapping[str, Any]) -> dict[str, float]:
    arrays = {tag: np.asarray(getattr(value, "value", value)) for tag, value in results.items()}
    return {
        tag: float(array)
        for tag, array in arrays.items()
        if array.ndim == 0 and array.dtype.kind in "iuf" and not bootstrap.is_interval_tag(tag)
    }
