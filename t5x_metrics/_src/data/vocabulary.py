"""What the data pipeline needs of a tokeniser."""

import abc
import collections
import itertools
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


class StoredVocabulary(abc.ABC):
    """A vocabulary that is all in its files, so runs can keep it and its tokens can be cached."""

    pad_id: int | None
    unk_id: int | None
    bos_id: int | None
    leading_ids: Sequence[int] = ()  # What the tokeniser puts before a text, such as BOS.

    @property
    @abc.abstractmethod
    def files(self) -> dict[str, bytes]:
        """By the names that they have in a checkpoint's folder."""

    @property
    @abc.abstractmethod
    def vocab_size(self) -> int: ...

    @property
    def size_before_added(self) -> int:
        """Without the tokens that were added at its end, for which a model may have no rows."""
        return self.vocab_size

    @property
    @abc.abstractmethod
    def eos_id(self) -> int | None: ...

    @abc.abstractmethod
    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]: ...

    @abc.abstractmethod
    def decode(self, ids: Iterable[int], /) -> str: ...

    def encode(self, text: str, /) -> list[int]:
        return self.encode_batch([text])[0]

    def named_tokens(self) -> dict[str, str]:
        """The texts that stand for `eos_token` and its like, by those names."""
        return {}

    def before_eos(self, ids: Iterable[int]) -> list[int]:
        return list(itertools.takewhile(lambda token: token != self.eos_id, map(int, ids)))


def encode_batch(vocabulary: Vocabulary, texts: Sequence[str]) -> Sequence[Sequence[int]]:
    if isinstance(vocabulary, StoredVocabulary):
        return vocabulary.encode_batch(texts)
    return [vocabulary.encode(text) for text in texts]


def lost_characters(vocabulary: Vocabulary, text: str, ids: Sequence[int]) -> str | None:
    """Returns `None` if the ids decode to the text, but for runs of white space."""
    decoded = vocabulary.decode(ids)
    if decoded.split() == text.split():
        return None
    lost = collections.Counter("".join(text.split())) - collections.Counter(decoded)
    return "".join(lost)


def files_of(vocabulary: Vocabulary | None) -> dict[str, bytes]:
    """What a run can store of a vocabulary, which may be one of seqio's."""
    if hasattr(vocabulary, "sentencepiece_model_file"):
        return {"spiece.model": vocabulary.sp_model}  # type: ignore[union-attr]
    return dict(getattr(vocabulary, "files", {}))


def require_room(vocabulary: Vocabulary, rows: int | None, of: str) -> None:
    """Raises if a model whose embedding has so many rows could not take ordinary text.

    Gemma 3 has no row for its last added token. Only a text that has such a token is refused.
    """
    needed = vocabulary.vocab_size
    if isinstance(vocabulary, StoredVocabulary):
        needed = vocabulary.size_before_added
    if rows is not None and needed > rows:
        raise ValueError(
            f"{of} have a vocabulary of {vocabulary.vocab_size} tokens, but the model has room "
            f"for {rows}. Use the model's vocabulary."
        )


def require_row_for(token: int, vocabulary: Vocabulary, rows: int | None, of: str) -> None:
    if rows is not None and token >= rows:
        raise ValueError(
            f"{of} have the token {vocabulary.decode([token])!r}, whose id is {token}, but the "
            f"model has room for {rows}. Remove it, or enlarge the model's embedding."
        )


def agree(a: Vocabulary, b: Vocabulary) -> bool:
    """By a sample of ids, since one vocabulary may come in two forms or differ in sentinels."""
    if a is b:
        return True
    size = min(each.vocab_size - getattr(each, "extra_ids", 0) for each in (a, b))
    return all(a.decode([i]) == b.decode([i]) for i in range(3, size, max(1, size // 64)))
