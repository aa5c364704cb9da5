"""Numbers and their intervals as short text."""

import math
from collections.abc import Mapping
from typing import Any

from t5x_metrics._src.scoring.bootstrap import interval_tags, is_interval_tag

NO_INTERVAL = "[no interval]"


def format_number(value: Any) -> str:
    number = float(value)
    return f"{number:.0f}" if 1e4 <= abs(number) < 1e10 else f"{number:.4g}"


def format_interval(low: float, high: float) -> str:
    return NO_INTERVAL if math.isnan(low) else f"[{format_number(low)}, {format_number(high)}]"


def format_values(values: Mapping[str, Any]) -> dict[str, str]:
    """Puts each interval beside its value, in place of two tags of its own."""
    texts = {tag: format_number(value) for tag, value in values.items()}
    for tag in values:
        low, high = interval_tags(tag)
        if low in values and high in values and not is_interval_tag(tag):
            texts[tag] += " " + format_interval(values[low], values[high])
            del texts[low], texts[high]
    return texts
