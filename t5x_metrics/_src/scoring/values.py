"""Turns what a metric function returns into CLU's values, which the writers take."""

import sys
from typing import Any

import clu.values
import numpy as np

_DEFAULT_BUCKETS = 30  # TensorBoard's.


def to_clu(value: Any) -> clu.values.Value:
    """Takes a number, a text or one of `seqio.metrics`' values."""
    # Whoever made one of seqio's values has imported seqio, and no one else should pay for that.
    seqio_metrics = sys.modules.get("seqio.metrics")
    if seqio_metrics is not None:
        match value:
            case seqio_metrics.Text(textdata=text):
                return clu.values.Text(text.decode() if isinstance(text, bytes) else text)
            case seqio_metrics.Image(image=image):
                return clu.values.Image(image)
            case seqio_metrics.Histogram(values=values, bins=bins):
                return clu.values.Histogram(np.asarray(values), bins or _DEFAULT_BUCKETS)
            case seqio_metrics.Audio(audiodata=audio, sample_rate=rate):
                return clu.values.Audio(audio, rate)
            case seqio_metrics.Generic(tensor=tensor, metadata=metadata):
                return clu.values.Summary(tensor, metadata)
    plain = np.asarray(getattr(value, "value", value)).item()
    return clu.values.Text(plain) if isinstance(plain, str) else clu.values.Scalar(plain)
