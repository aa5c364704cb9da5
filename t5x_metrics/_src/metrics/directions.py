"""Whether a logged value is better high or low. That is declared, and never read from a name."""

from collections.abc import Mapping
from typing import Any, Literal

import clu.metrics
import jax

from t5x_metrics._src.base.trees import by_name
from t5x_metrics._src.metrics.clu_internals import metrics_of

Direction = Literal["higher", "lower"]
INTERVAL_ENDS = ("ci95_low", "ci95_high")


def direction_in(metrics: Any, tag: str) -> Direction | None:
    """That of the value which a tree of metrics, or its `jax.eval_shape`, logs as `tag`.

    >>> from t5x_metrics import Average, Regression
    >>> metrics = {"fit": Regression.empty(), "accuracy": Average.empty()}
    >>> [direction_in(metrics, tag) for tag in ("fit/r2", "fit/mae", "accuracy")]
    ['higher', 'lower', None]
    """
    found = _by_key(metrics)
    for key in sorted(found, key=len, reverse=True):
        if (part := part_of(tag, key)) is not None:
            return direction_of(type(found[key]), part)
    return None


def direction_of(cls: Any, part: str = "") -> Direction | None:
    """That of what a metric class logs under `<tag>/<part>`."""
    declared = _declaration(cls)
    if callable(declared):  # A wrapper asks the class that it wraps.
        declared = declared(part)
    elif isinstance(declared, Mapping):
        declared = declared.get(part.partition("/")[0])
    if not isinstance(declared, str):
        return None
    return require_direction(f"{cls.__name__}.better", declared)


def _declaration(cls: Any) -> Any:
    for base in cls.__mro__:
        if base is clu.metrics.Accuracy:
            return "higher"
        if "better" in vars(base):
            return cls.better
        if "compute" in vars(base):  # It computes something else than its bases declare.
            break
    return None


def require_direction(name: str, value: Any) -> Direction:
    if value not in ("higher", "lower"):
        raise ValueError(f"`{name}` must be 'higher' or 'lower', not {value!r}.")
    return value  # type: ignore[no-any-return]


def part_of(tag: str, key: str) -> str | None:
    """What follows `key` in `tag`, or `None` if the tag is not under it."""
    return tag[len(key) + 1 :] if f"{tag}/".startswith(f"{key}/") else None


def _by_key(metrics: Any) -> dict[str, Any]:
    def is_leaf(node: Any) -> bool:
        return isinstance(node, clu.metrics.Metric | clu.metrics.Collection)

    def opened(node: Any) -> Any:
        return metrics_of(node) if isinstance(node, clu.metrics.Collection) else node

    return by_name(jax.tree.map(opened, metrics, is_leaf=is_leaf), is_leaf)
