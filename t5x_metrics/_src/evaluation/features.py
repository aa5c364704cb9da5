"""A task's examples as a model takes them, in any order."""

from typing import Protocol

import numpy as np

from t5x_metrics._src.data.packing import EncoderDecoder
from t5x_metrics._src.data.source import FEATURES, Lengths, Source
from t5x_metrics._src.evaluation.shapes import Widths


class Features(Protocol):
    @property
    def digest(self) -> str:
        """Differs if any batch would."""

    @property
    def lengths(self) -> np.ndarray:
        """`[examples, 2]`: the tokens in each input and target."""

    @property
    def limits(self) -> Widths:
        """The full widths of inputs and targets."""

    def batch(self, numbers: np.ndarray, widths: Widths) -> dict[str, np.ndarray]:
        """One example in each row. Widths below `limits` leave out only padding."""


class SourceFeatures:
    """The `Features` of a source's first examples, whose uncut `lengths` are given."""

    def __init__(
        self, source: Source, lengths: np.ndarray, limits: Lengths, *, hide_targets: bool = False
    ) -> None:
        self._source, self._hide_targets = source, hide_targets
        self.limits = tuple(limits[feature] for feature in FEATURES)
        self.lengths = np.minimum(lengths, np.array(self.limits, lengths.dtype))
        self.digest = f"{source.digest} {len(lengths)} {self.limits} {hide_targets}"

    def batch(self, numbers: np.ndarray, widths: Widths) -> dict[str, np.ndarray]:
        lengths = dict(zip(FEATURES, widths, strict=True))
        layout = EncoderDecoder(lengths, pack=False, with_lengths=self._source.uses_id_0)
        examples = [layout.cut(self._source[number]) for number in numbers.tolist()]
        if self._hide_targets:
            examples = [example._replace(targets=example.targets[:0]) for example in examples]
        return layout.to_batch([[example] for example in examples])
