"""What metrics with a score for each class share: the classes' names, and how they are logged."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import clu.values
import jax

from t5x_metrics._src.base.arguments import require_count
from t5x_metrics._src.metrics.inputs import divide, library_for


def count_and_names(argument: str, given: Any) -> tuple[int, tuple[str, ...]]:
    """Reads an argument that is either the number of classes or their names."""
    if isinstance(given, str) or not isinstance(given, Iterable):
        require_count(argument, given)
        return int(given), ()
    names = tuple(map(str, given))
    is_ordered = not isinstance(given, set | frozenset)
    if not (is_ordered and names and all(names)) or len(set(names)) != len(names):
        raise ValueError(f"`{argument}` must list each name once, in order, not {given!r}.")
    return len(names), names


def for_writers(
    results: Mapping[str, jax.Array], prefix: str, names: Sequence[str]
) -> clu.values.Value:
    """The results that start with `prefix` are vectors. They are logged only if they have names."""
    parts: Any = {}
    for key, value in results.items():
        if not key.startswith(prefix):
            parts[key] = value
        elif names:
            parts[key] = {name: value[..., index] for index, name in enumerate(names)}
    return clu.values.Scalar(parts)


def ratio_or_zero(numerator: jax.Array, denominator: jax.Array) -> jax.Array:
    """A score with nothing to divide by is 0, as in scikit-learn."""
    return library_for(numerator).where(denominator == 0, 0, divide(numerator, denominator))
