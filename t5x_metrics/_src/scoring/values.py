"""Turns what a metric function returns into CLU's values, which the writers take."""

import sys
from collections.abc import Mapping
from typing import Any

import clu.values
import numpy as np

from t5x_metrics._src.metrics.trees import Summary

_DEFAULT_BUCKETS = 30  # TensorBoard's.


def to_summary(values: Mapping[str, Any]) -> Summary:
    """Takes numbers, texts and `seqio.metrics`' values, by tag."""
    return {tag: _to_clu(tag, value) for tag, value in values.items()}


def _to_clu(tag: str, value: Any) -> clu.values.Value:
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
    array = np.asarray(getattr(value, "value", value))
    if array.size != 1:
        raise ValueError(
            f"A metric function returned {array.size} values for {tag!r}. Give each a tag of its "
            "own, or wrap them in a `seqio.metrics.Histogram`."
        )
    plain = array.item()
    return clu.values.Text(plain) if isinstance(plain, str) else clu.values.Scalar(plain)
