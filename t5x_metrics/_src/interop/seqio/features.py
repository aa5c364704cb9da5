"""What a seqio feature converter makes of a task, as `Features` in a temporary file."""

import array
import hashlib
import tempfile
import weakref

import numpy as np
import tensorflow as tf

from t5x_metrics._src.data.source import Lengths
from t5x_metrics._src.evaluation.settings import Widths

_TOKENS = ("encoder_input_tokens", "decoder_target_tokens")
_SIDES = ("encoder", "decoder")


class ConvertedFeatures:
    """Reads `dataset` once. The zeros at the end of each array, mostly padding, are not stored."""

    def __init__(self, dataset: tf.data.Dataset, limits: Lengths) -> None:
        self.limits = limits.get("inputs", 0), limits.get("targets", 0)
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._ends = array.array("q", [0])  # Of each feature of each example, in turn.
        digest, lengths = hashlib.sha256(), []
        for chunk in dataset.batch(256).as_numpy_iterator():
            self._templates = {name: np.zeros_like(x[0]) for name, x in chunk.items()}
            for arrays in zip(*chunk.values(), strict=True):
                for values in arrays:
                    content = values.tobytes().rstrip(b"\0")
                    digest.update(content)
                    self._ends.append(self._ends[-1] + self._file.write(content))
            lengths.append(_lengths(chunk))
        digest.update(self._ends)
        self.digest = digest.hexdigest()
        self.lengths = np.concatenate(lengths)

    def batch(self, numbers: np.ndarray, widths: Widths) -> dict[str, np.ndarray]:
        batch = {}
        for offset, (name, template) in enumerate(self._templates.items()):
            indices = numbers * len(self._templates) + offset
            content = b"".join(self._read(i).ljust(template.nbytes, b"\0") for i in indices)
            batch[name] = np.frombuffer(content, template.dtype).reshape(-1, *template.shape)
        if widths == self.limits:
            return batch
        by_side = dict(zip(_SIDES, widths, strict=True))
        return {name: x[:, : by_side[name.partition("_")[0]]] for name, x in batch.items()}

    def _read(self, index: int) -> bytes:
        self._file.seek(self._ends[index])
        return self._file.read(self._ends[index + 1] - self._ends[index])


def _lengths(chunk: dict[str, np.ndarray]) -> np.ndarray:
    """To seqio, id 0 is padding. Only the rows of its default converter are ever trimmed."""
    lengths = np.ones((len(next(iter(chunk.values()))), len(_TOKENS)), np.int32)
    for side, name in enumerate(_TOKENS):
        if name in chunk and chunk[name].ndim == 2:
            positions = np.arange(1, chunk[name].shape[1] + 1)
            lengths[:, side] = ((chunk[name] != 0) * positions).max(axis=1, initial=1)
    return lengths
