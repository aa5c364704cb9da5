"""Names a metric to watch, checks that it exists, settles which way is better, and reads it."""

import difflib
import logging
from collections.abc import Collection

from t5x_metrics._src.loop.hooks.base import MetricsByTask
from t5x_metrics._src.metrics.base import Direction

_logger = logging.getLogger(__name__)
_MODES = {"lower": "min", "higher": "max"}


def as_metric_name(name: str, value: object) -> tuple[str, str]:
    if not (isinstance(value, tuple | list) and [type(part) for part in value] == [str, str]):
        raise ValueError(f"`{name}` must be `(task, metric)`, like ('dev', 'loss'), not {value!r}.")
    return value[0], value[1]


def sign_of(name: str, mode: str) -> int:
    """The factor that makes lower better."""
    if mode not in ("min", "max"):
        raise ValueError(f"`{name}` must be 'min' or 'max', not {mode!r}.")
    return 1 if mode == "min" else -1


def choose_mode(argument: str, mode: str | None, metric: str, declared: Direction | None) -> str:
    """Returns the user's `mode`, or else the one that the metric declares."""
    if mode is None and declared is None:
        raise ValueError(
            f"No metric of that task declares whether a higher or a lower {metric!r} is better. "
            f"If the name is right, set `{argument}` to 'max' or 'min'."
        )
    if declared is None or mode == _MODES[declared]:
        return str(mode)
    if mode is not None:
        _logger.warning(
            "`%s` is %r, but a %s %r is better, so the worst counts as the best. Did you mean %r?",
            argument,
            mode,
            declared,
            metric,
            _MODES[declared],
        )
    return mode or _MODES[declared]


def require_watched(watcher: str, kind: str, name: str, known: Collection[str]) -> None:
    if name in known:
        return
    message = f"{watcher} watches the {kind} {name!r}, which does not exist. "
    if close := difflib.get_close_matches(name, known, n=1):
        message += f"Did you mean {close[0]!r}? "
    listed = ", ".join(sorted({_abbreviate(tag) for tag in known}))
    raise ValueError(f"{message}The {kind}s are: {listed or 'none'}.")


def _abbreviate(tag: str) -> str:
    """Lists a statistic of every parameter once."""
    return f"{tag.partition('/')[0]}/..." if tag.startswith("weight_") else tag


def read_scalar(watcher: str, metrics_by_task: MetricsByTask, task: str, metric: str) -> float:
    require_watched(watcher, "task", task, metrics_by_task)
    require_watched(watcher, "metric", metric, metrics_by_task[task])
    value = metrics_by_task[task][metric]
    number = getattr(value, "value", value)
    if isinstance(number, str) or getattr(number, "size", 1) != 1:
        raise TypeError(f"{watcher} watches {metric!r}, a {type(value).__name__}; choose a scalar.")
    return float(number)
