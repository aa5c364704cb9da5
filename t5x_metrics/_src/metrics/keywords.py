"""Refuses keywords that a metric would ignore, but that may have been meant for it.

A CLU Collection gives every output to every metric, so not every unknown keyword can be an error.
A name only ever leads to a refusal here, and never changes a result.
"""

import difflib
import functools
import re
from collections.abc import Mapping
from typing import Any, NoReturn

from t5x_metrics._src.base.trees import as_array
from t5x_metrics._src.metrics.inputs import lines_up

SAMPLE_WEIGHTS = ("sample_weights", "sample_weight")  # As metrax and scikit-learn call them.
IGNORED_LABELS = ("ignore_index", "ignore_label", "ignore_class")  # As torch and Keras do.
# What other libraries' metrics take, each with what to do here.
COMMON_SETTINGS = {
    **dict.fromkeys(
        ["axis", "dim", "reduction"],
        "It measures all values. For a result for each row, use `jax.vmap`.",
    ),
    **dict.fromkeys(
        [*IGNORED_LABELS, "pad_id", "pad_token_id", "padding_idx"],
        "Pass `mask=labels != that_label`.",
    ),
}
CLASS_WEIGHTS = dict.fromkeys(
    ["class_weights", "class_weight", "pos_weight"], "Pass `weights=class_weights[labels]`."
)
_WORDS = {
    "mask": {
        *("mask", "masks", "masked", "where", "valid", "real", "keep", "include", "exclude"),
        *("ignore", "ignored", "pad", "padded", "padding", "paddings", "nonpadding"),
    },
    "weights": {"weight", "weights", "weighting", "w"},
}


def sample_weights(weights: Any, others: Mapping[str, Any]) -> Any:
    """The weights, under any of their names."""
    given = (weights, *map(others.get, SAMPLE_WEIGHTS))
    return next((array for array in given if array is not None), None)


def refuse_settings(name: str, ignored: Mapping[str, Any], remedies: Mapping[str, str]) -> None:
    for keyword, remedy in remedies.items():
        if ignored.get(keyword) is not None:
            _refuse(name, keyword, remedy)


def refuse_other_names(name: str, ignored: Mapping[str, Any], values: Any, **given: Any) -> None:
    """Refuses what could be the `mask` or `weights` of `values`, unless that is `given`."""
    unset = [argument for argument, array in given.items() if array is None]
    for keyword, array in ignored.items():
        argument = resembled(keyword)
        if argument is None or argument not in unset or (shape := _shape(array)) is None:
            continue
        # A scalar such as `weight_decay` is just another output, but `weight` is not.
        fits = lines_up(shape, _shape(values) or ()) if shape else _is_misspelt(keyword, argument)
        if fits:
            _refuse(name, keyword, f"If it is meant to count, name it `{argument}`.")


@functools.cache
def resembled(keyword: str) -> str | None:
    """Returns "mask" or "weights", if the keyword may be another name of that."""
    words = set(re.findall("[a-z]+", re.sub("([a-z])([A-Z])", r"\1_\2", keyword).lower()))
    for argument, usual in _WORDS.items():
        if words & usual or any(_is_misspelt(word, argument) for word in words):
            return argument
    return None


def _is_misspelt(word: str, argument: str) -> bool:
    word = word.lower()
    if word[:1] != argument[0]:  # `heights` are no misspelt `weights`.
        return False
    is_close = difflib.SequenceMatcher(None, word, argument).ratio() >= 0.8
    return is_close or sorted(word) == sorted(argument)


def _shape(array: Any) -> tuple[int, ...] | None:
    """Or `None` of what is no array of numbers."""
    if hasattr(array, "shape") or array is None:
        return getattr(array, "shape", None)
    try:
        return as_array(array).shape
    except (TypeError, ValueError):
        return None


def _refuse(name: str, keyword: str, remedy: str) -> NoReturn:
    raise ValueError(
        f"{name} would ignore `{keyword}`. {remedy} If it is for another metric of a Collection, "
        f"build this one with `from_fun`, and list `{keyword}` among that function's parameters."
    )
