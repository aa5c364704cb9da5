"""What a writer is, and how computed values reach one."""

import collections
import functools
from collections.abc import Mapping
from typing import Any, TypeVar

import clu.values
import jax
import numpy as np

from t5x_metrics._src.metrics.histogram import Buckets
from t5x_metrics._src.metrics.trees import flatten_values


class Writer:
    """The methods of CLU's `MetricWriter`, which cannot be imported without TensorFlow.

    Each does nothing here, so a back end overrides only what it can store.

    >>> class LossPrinter(Writer):
    ...     def write_scalars(self, step, scalars):
    ...         print(step, scalars["loss"])
    >>> write_values(LossPrinter(), 3, {"loss": 0.5, "note": "ignored"})
    3 0.5
    """

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        """Writes numbers; a direct caller may pass arrays. A step may come in several calls."""

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        """Writes strings."""

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        """Writes `[H, W, C]` or `[N, H, W, C]` images: uint8, or floats from 0 to 1."""

    def write_histograms(
        self, step: int, arrays: Mapping[str, Any], num_buckets: Mapping[str, int] | None = None
    ) -> None:
        """Writes a histogram of each array's values."""

    def _write_buckets(self, step: int, histograms: Mapping[str, Buckets]) -> None:
        """Writes histograms that are already counted, as the `Histogram` metric's are."""
        method_of(self, "write_histograms")(step, {k: _sample(b) for k, b in histograms.items()})

    def write_hparams(self, hparams: Mapping[str, Any]) -> None:
        """Writes the run's hyperparameters."""

    def write_audios(self, step: int, audios: Mapping[str, Any], *, sample_rate: int) -> None:
        """Writes `[N, T, C]` sound. No shipped back end stores it."""

    def write_videos(self, step: int, videos: Mapping[str, Any]) -> None:
        """Writes `[N, T, H, W, C]` videos. No shipped back end stores them."""

    def write_summaries(
        self, step: int, values: Mapping[str, Any], metadata: Mapping[str, Any] | None = None
    ) -> None:
        """Writes raw tensors. No shipped back end stores them."""

    def flush(self) -> None:
        """Returns when everything written so far is stored."""

    def close(self) -> None:
        """Flushes, and releases what the writer holds."""
        self.flush()


class CountingWriter(Writer):
    """For a back end that stores counted histograms, in `_write_buckets`."""

    def write_histograms(
        self, step: int, arrays: Mapping[str, Any], num_buckets: Mapping[str, int] | None = None
    ) -> None:
        sizes = num_buckets or {}
        self._write_buckets(step, {tag: to_buckets(x, sizes.get(tag)) for tag, x in arrays.items()})


W = TypeVar("W", bound=Writer)


def write_values(writer: Any, step: int, values: Mapping[str, Any]) -> None:
    """Sends each value to the method for its type, on our writer or any CLU writer.

    Args:
      writer: where to write.
      step: the step that the values belong to.
      values: numbers, strings, `clu.values` objects, and dicts of them, by tag.

    >>> from t5x_metrics import TerminalWriter
    >>> write_values(TerminalWriter(), 3, {"loss": 0.5, "aux": {"balance_loss": 0.25}})
    step 3  loss 0.5  aux/balance_loss 0.25
    """
    by_type: dict[type, dict[str, Any]] = collections.defaultdict(dict)
    for tag, value in flatten_values(values).items():
        by_type[type(value)][tag] = value
    for kind, typed in by_type.items():
        plain = {tag: value.value for tag, value in typed.items()}
        if issubclass(kind, clu.values.Scalar):
            writer.write_scalars(step, plain)
        elif issubclass(kind, clu.values.Text):
            writer.write_texts(step, plain)
        elif issubclass(kind, clu.values.Image):
            writer.write_images(step, plain)
        elif issubclass(kind, clu.values.Histogram):
            writer.write_histograms(step, plain, {tag: v.num_buckets for tag, v in typed.items()})
        elif issubclass(kind, Buckets):
            method_of(writer, "_write_buckets")(step, typed)
        elif issubclass(kind, clu.values.HyperParam):
            writer.write_hparams(plain)
        elif issubclass(kind, clu.values.Audio):
            for tag, value in typed.items():
                writer.write_audios(step, {tag: value.value}, sample_rate=value.sample_rate)
        elif issubclass(kind, clu.values.Summary):
            for tag, value in typed.items():
                writer.write_summaries(step, {tag: value.value}, value.metadata)
        else:
            raise TypeError(f"Cannot log {list(typed)}: a {kind.__name__} is no `clu.values` type.")


def method_of(writer: Any, name: str) -> Any:
    """The writer's own method, or `Writer`'s default where it has none."""
    return getattr(writer, name, None) or getattr(Writer, name).__get__(writer)


def first_process_only(cls: type[W]) -> type[W]:
    """Makes a back end's `write_...` methods do nothing on any process but 0."""

    def guard(method: Any) -> Any:
        @functools.wraps(method)
        def guarded(*args: Any, **kwargs: Any) -> None:
            if jax.process_index() == 0:
                method(*args, **kwargs)

        return guarded

    for name in [name for name in vars(cls) if name.lstrip("_").startswith("write_")]:
        setattr(cls, name, guard(getattr(cls, name)))
    return cls


def to_numbers(scalars: Mapping[str, Any]) -> dict[str, int | float]:
    """Python numbers by tag. An array among the scalars becomes `tag/0`, `tag/1` and so on."""
    flat = flatten_values(scalars)
    if texts := [tag for tag, value in flat.items() if not isinstance(value, clu.values.Scalar)]:
        raise TypeError(f"{texts} are no numbers. Use `write_texts` or `write_values`.")
    return {tag: value.value for tag, value in flat.items()}


def to_buckets(values: Any, num_buckets: int | None) -> Buckets:
    """Counts the finite values into equal buckets."""
    flat = np.asarray(values, np.float64).ravel()
    return Buckets(*np.histogram(flat[np.isfinite(flat)], num_buckets or 30))


def to_pixels(images: Any) -> np.ndarray:
    """Returns `[N, H, W, 3 or 4]` uint8."""
    pixels = np.asarray(images)
    if pixels.ndim not in (3, 4) or pixels.shape[-1] not in (1, 3, 4):
        raise ValueError(f"Images are [H, W, C] or [N, H, W, C], C 1, 3 or 4, not {pixels.shape}.")
    if pixels.dtype.kind not in "iu":
        pixels = np.rint(np.nan_to_num(pixels.astype(np.float32)) * 255)
    pixels = np.clip(pixels, 0, 255).astype(np.uint8).reshape(-1, *pixels.shape[-3:])
    return pixels.repeat(3, axis=-1) if pixels.shape[-1] == 1 else pixels


def _sample(buckets: Buckets, most: int = 10_000) -> np.ndarray:
    """Values with the histogram's shape, for writers that can only count for themselves."""
    total = buckets.value.sum()
    scale = 1 if total <= most and (buckets.value % 1 == 0).all() else most / total
    return np.repeat(buckets.centres, np.rint(buckets.value * scale).astype(int))
