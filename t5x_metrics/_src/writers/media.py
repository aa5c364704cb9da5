"""Images and histograms, in the forms that back ends store."""

from collections.abc import Mapping
from typing import Self

import numpy as np
import numpy.typing as npt

from t5x_metrics._src.metrics.histogram import Buckets

_DEFAULT_BUCKETS = 30
_MOST_SAMPLES = 10_000


class CountedValues(np.ndarray):
    """How a histogram that is already counted passes through `write_histograms`.

    To any writer it is an array of values with the histogram's shape. `to_buckets` gives back the
    exact counts.
    """

    buckets: Buckets | None = None  # An array that is derived from this one has none.

    @classmethod
    def of(cls, buckets: Buckets) -> Self:
        counts = buckets.value
        if counts.sum() > _MOST_SAMPLES or (counts % 1).any():
            counts = counts * (_MOST_SAMPLES / counts.sum())
        values = np.repeat(buckets.centres, np.rint(counts).astype(int)).view(cls)
        values.buckets = buckets
        return values


def to_buckets(
    arrays: Mapping[str, npt.ArrayLike], num_buckets: Mapping[str, int] | None
) -> dict[str, Buckets]:
    """Counts each array's finite values into equal buckets, unless they are counted already."""
    sizes = num_buckets or {}
    return {tag: _count(values, sizes.get(tag)) for tag, values in arrays.items()}


def _count(values: npt.ArrayLike, num_buckets: int | None) -> Buckets:
    if isinstance(values, CountedValues) and values.buckets is not None:
        return values.buckets
    flat = np.asarray(values, np.float64).ravel()
    counts, edges = np.histogram(flat[np.isfinite(flat)], num_buckets or _DEFAULT_BUCKETS)
    return Buckets(counts, edges)


def to_pixels(images: npt.ArrayLike) -> np.ndarray:
    """Returns `[N, H, W, 3 or 4]` uint8."""
    pixels = np.asarray(images)
    if pixels.ndim not in (3, 4) or pixels.shape[-1] not in (1, 3, 4):
        raise ValueError(f"Images are [H, W, C] or [N, H, W, C], C 1, 3 or 4, not {pixels.shape}.")
    if pixels.dtype.kind not in "iu":
        pixels = np.rint(np.nan_to_num(pixels.astype(np.float32)) * 255)
    pixels = np.clip(pixels, 0, 255).astype(np.uint8)
    if pixels.ndim == 3:
        pixels = pixels[np.newaxis]
    is_grey = pixels.shape[-1] == 1
    return pixels.repeat(3, axis=-1) if is_grey else pixels
