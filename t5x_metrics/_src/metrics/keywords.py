"""Warns of keywords that a metric ignores, but that were probably meant for it.

A CLU Collection gives every output to every metric, so an unknown keyword cannot be an error.
"""

import difflib
import functools
import logging
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

_logger = logging.getLogger(__name__)
SAMPLE_WEIGHTS = ("sample_weights", "sample_weight")  # As metrax and scikit-learn call them.
_OTHER_NAMES = {
    "mask": ("where", "loss_mask", "padding_mask", "sample_mask"),
    "weights": (*SAMPLE_WEIGHTS, "loss_weights", "class_weights", "class_weight"),
}
# What other libraries' metrics take, each with what to do here.
COMMON_SETTINGS = {
    "axis": "It measures all values. For a result for each row, use `jax.vmap`.",
    **dict.fromkeys(
        ["ignore_index", "ignore_label", "ignore_class"], "Pass `mask=labels != that_label`."
    ),
}


def warn_of_ignored(
    metric_name: str, ignored: Iterable[str], settings: Mapping[str, str], unset: Iterable[str] = ()
) -> None:
    """Warns of `settings`, and of what resembles a `mask` or `weights` that are still `unset`."""
    arguments = list(unset)
    for keyword in ignored:
        if keyword in settings:
            warn_once(metric_name, keyword, settings[keyword])
        for argument in arguments:
            if _resembles(keyword, argument):
                warn_once(metric_name, keyword, f"If it is meant to count, name it `{argument}`.")


def warn_of_unapplied_mask(
    metric_name: str, ignored: Mapping[str, Any], values: Any, remedy: str
) -> None:
    """For a metric that takes no mask or weights: warns of any that line up with `values`."""
    rows = np.shape(values)[:1]
    for keyword in ("mask", "weights", *SAMPLE_WEIGHTS):
        if rows and np.shape(ignored.get(keyword, 0))[:1] == rows:
            warn_once(metric_name, keyword, remedy)


@functools.cache
def warn_once(metric_name: str, keyword: str, remedy: str) -> None:
    _logger.warning("%s ignores `%s`. %s", metric_name, keyword, remedy)


@functools.cache
def _resembles(keyword: str, argument: str) -> bool:
    if keyword in _OTHER_NAMES[argument]:
        return True
    keyword = keyword.lower()
    if keyword[:1] != argument[0]:  # `heights` are no misspelt `weights`.
        return False
    is_close = difflib.SequenceMatcher(None, keyword, argument).ratio() >= 0.8
    return is_close or sorted(keyword) == sorted(argument)
