"""What the data pipeline needs of a tokeniser."""

from collections.abc import Iterable, Sequence
from typing import Protocol


class Vocabulary(Protocol):
    """The part of seqio's `Vocabulary` that needs no TensorFlow, so seqio's own fit it too."""

    @property
    def vocab_size(self) -> int: ...

    @property
    def eos_id(self) -> int | None: ...

    def encode(self, text: str, /) -> Sequence[int]:
        """Returns the text's ids, with no EOS."""

    def decode(self, ids: Iterable[int], /) -> str:
        """Returns the text of the ids before the first EOS."""
