"""Says how two trees of values differ."""

from typing import Any

import numpy as np

from t5x_metrics._src.base.trees import by_name


def first_difference(actual: Any, expected: Any, rtol: float, floor: float = 1e-3) -> str | None:
    """Compares relative to each array's largest value, or to `floor`. NaN equals NaN."""
    got, wanted = by_name(actual), by_name(expected)
    if got.keys() != wanted.keys():
        return f"the values {list(got)} instead of {list(wanted)}"
    for name, value in wanted.items():
        a, b = np.asarray(got[name], np.float64), np.asarray(value, np.float64)
        prefix = f"{name} = " if name else ""
        if a.shape != b.shape:
            return f"{prefix}an array of shape {a.shape} instead of {b.shape}"
        scale = np.abs(b[np.isfinite(b)]).max(initial=floor)
        close = np.isclose(a, b, rtol=0, atol=rtol * scale, equal_nan=True)
        if not close.all():
            return f"{prefix}{a[~close].flat[0]:.6g} instead of {b[~close].flat[0]:.6g}"
    return None
