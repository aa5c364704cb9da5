"""Groups examples by length, so that little padding is computed and few shapes are compiled."""

from collections.abc import Collection, Iterator

import numpy as np

# A new shape costs seconds of compiling, so it must be this much smaller and save this many tokens.
_SHRINKAGE, _TOKENS_SAVED = 0.85, 4096
_USUAL_WIDTH = 512
Widths = tuple[int, ...]


def plan_batches(
    lengths: np.ndarray, limits: Widths, batch_size: int, compiled: Collection[Widths]
) -> Iterator[tuple[np.ndarray, Widths]]:
    """Yields each batch's rows and widths, given `[examples, sides]` lengths.

    The longest come first, so that a lack of memory shows at once.
    """
    order = _longest_first(lengths)
    needs = _needs_from_here_on(lengths[order])
    known = set(compiled)
    start = 0
    while start < len(order):
        rounded_up = needs[start] + -needs[start] % 8
        tight = tuple(np.minimum(rounded_up, limits).tolist())
        fitting = [widths for widths in known if all(needs[start] <= widths)]
        widths = min(fitting, key=lambda widths: (sum(widths), widths), default=tight)
        saved = (sum(widths) - sum(tight)) * (len(order) - start)
        if sum(tight) <= _SHRINKAGE * sum(widths) and saved >= _TOKENS_SAVED:
            widths = tight
        known.add(widths)
        rows = order[start : start + rows_that_fit(batch_size, widths)]
        start += len(rows)
        yield rows, widths


def _longest_first(lengths: np.ndarray) -> np.ndarray:
    """By the sum of the sides, or by the side that is longer for its kind, if that pads less."""
    relative = lengths / np.maximum(lengths.mean(axis=0), 1)
    sizes = lengths.sum(axis=1), relative.max(axis=1, initial=0)
    orders = [np.argsort(-size, kind="stable") for size in sizes]
    return min(orders, key=lambda order: _needs_from_here_on(lengths[order]).sum())


def _needs_from_here_on(lengths: np.ndarray) -> np.ndarray:
    """The widths that hold each example, together with all that follow it."""
    return np.maximum.accumulate(lengths[::-1])[::-1]


def rounded_widths(lengths: np.ndarray) -> np.ndarray:
    """Up to 32, 64, 128 or a multiple of 256."""
    step = np.select([lengths <= 64, lengths <= 128], [32, 128], 256)
    return lengths + -lengths % step


def rows_that_fit(batch_size: int, widths: Collection[int]) -> int:
    """Attention's memory grows with the square of the width, so very long rows go in fewer."""
    return max(1, batch_size * _USUAL_WIDTH**2 // max([_USUAL_WIDTH, *widths]) ** 2)
