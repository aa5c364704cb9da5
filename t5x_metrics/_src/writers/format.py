"""Numbers and estimates as short text."""

from collections.abc import Mapping
from typing import Any, SupportsFloat

from t5x_metrics._src.scoring.estimates import Estimate, Interval, from_tags

NO_INTERVAL = "[no interval]"


def format_number(value: SupportsFloat) -> str:
    number = float(value)
    return f"{number:.0f}" if 1e4 <= abs(number) < 1e10 else f"{number:.4g}"


def format_interval(interval: Interval) -> str:
    if not interval.is_defined:
        return NO_INTERVAL
    return f"[{format_number(interval.low)}, {format_number(interval.high)}]"


def format_estimate(estimate: Estimate) -> str:
    if estimate.interval is None:
        return format_number(estimate.value)
    return f"{format_number(estimate.value)} {format_interval(estimate.interval)}"


def format_values(values: Mapping[str, Any]) -> dict[str, str]:
    """Puts each interval beside its value, in place of two tags of its own."""
    return {tag: format_estimate(estimate) for tag, estimate in from_tags(values).items()}
