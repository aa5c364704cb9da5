"""The TensorBoard back end.

It takes only the protocol buffers from TensorBoard, and imports them on first use. TensorBoard's
own file writer imports TensorFlow, and tensorboardX imports PyTorch where that is installed.
"""

import io
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from etils import epath

from t5x_metrics._src.base.files import LogFile
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.metrics.histogram import Buckets
from t5x_metrics._src.writers import event_files
from t5x_metrics._src.writers.writer import (
    Writer,
    first_process_only,
    to_buckets,
    to_numbers,
    to_pixels,
)

_Value = dict[str, Any]  # The fields of a `Summary.Value` protocol buffer.


@first_process_only
class TensorBoardWriter(Writer):
    """Writes scalars, text, histograms, images and hyperparameters as TensorBoard events.

    >>> import os, tempfile
    >>> with tempfile.TemporaryDirectory() as log_dir:
    ...     TensorBoardWriter(log_dir).write_scalars(1, {"loss": 0.5})
    ...     os.listdir(log_dir)[0].startswith("events.out.tfevents")
    True
    """

    def __init__(self, log_dir: epath.PathLike) -> None:
        self._log_dir = to_path(log_dir)
        self._file: LogFile | None = None

    def write_scalars(self, step: int, scalars: Mapping[str, Any]) -> None:
        numbers = to_numbers(scalars)
        self._write(step, [{"tag": tag, "simple_value": value} for tag, value in numbers.items()])

    def write_texts(self, step: int, texts: Mapping[str, str]) -> None:
        self._write(step, [_text(tag, text) for tag, text in texts.items()])

    def write_images(self, step: int, images: Mapping[str, Any]) -> None:
        self._write(step, [_image(tag, to_pixels(batch)) for tag, batch in images.items()])

    def write_histograms(
        self, step: int, arrays: Mapping[str, Any], num_buckets: Mapping[str, int] | None = None
    ) -> None:
        counted = to_buckets(arrays, num_buckets)
        self._write(step, [_histogram(tag, buckets) for tag, buckets in counted.items()])

    def write_hparams(self, hparams: Mapping[str, Any]) -> None:
        from tensorboard.plugins.hparams.summary_v2 import hparams_pb

        plain = {
            name: value if isinstance(value, int | float | str) else str(value)
            for name, value in hparams.items()
        }
        # With no trial id, TensorBoard names the trial after its folder.
        self._write(0, hparams_pb(plain, trial_id="").value)

    def flush(self) -> None:
        if self._file:
            self._file.flush()

    def _write(self, step: int, values: Iterable[_Value]) -> None:
        content = event_files.record(step=int(step), summary={"value": values})
        if self._file is None:
            self._file = LogFile(event_files.new_file(self._log_dir))
            content = event_files.first_record() + content
        self._file.append(content)


def _text(tag: str, text: str) -> _Value:
    return {
        "tag": tag,
        "metadata": {"plugin_data": {"plugin_name": "text"}},
        "tensor": {
            "dtype": "DT_STRING",
            "tensor_shape": {"dim": [{"size": 1}]},
            "string_val": [text.encode()],
        },
    }


def _image(tag: str, pixels: np.ndarray) -> _Value:
    """One picture, with the images side by side."""
    import PIL.Image

    strip = np.concatenate(list(pixels), axis=1)
    png = io.BytesIO()
    PIL.Image.fromarray(strip).save(png, format="PNG")
    height, width, channels = strip.shape
    return {
        "tag": tag,
        "image": {
            "height": height,
            "width": width,
            "colorspace": channels,
            "encoded_image_string": png.getvalue(),
        },
    }


def _histogram(tag: str, buckets: Buckets) -> _Value:
    counts = buckets.value
    return {
        "tag": tag,
        "histo": {
            "min": buckets.edges[0],
            "max": buckets.edges[-1],
            "num": counts.sum(),
            "sum": counts @ buckets.centres,
            "sum_squares": counts @ buckets.centres**2,
            "bucket_limit": buckets.edges[1:].tolist(),
            "bucket": counts.tolist(),
        },
    }
