"""SentencePiece models, with T5's sentinels."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, Self

import sentencepiece
from etils import epath
from sentencepiece import sentencepiece_model_pb2

from t5x_metrics._src.data.vocabulary import StoredVocabulary

FILE = "spiece.model"
_PROTO: Any = sentencepiece_model_pb2
_SIZES_WITH_SENTINELS = (32_000, 250_000)  # T5's and mT5's.
_SENTINELS = 100
_SENTINEL = re.compile(r"(<extra_id_\d+>)")


class SentencePiece(StoredVocabulary):
    """Sentinels are pieces at the end of the model, as in seqio's `SentencePieceVocabulary`.

    Attributes:
      extra_ids: how many sentinels there are.
    """

    def __init__(self, model: bytes) -> None:
        self._model = model
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=model)
        self._sentinels: dict[str, int] = {}
        for token in reversed(range(self.vocab_size)):
            piece = self._processor.id_to_piece(token)
            if not (piece.startswith("▁") and _SENTINEL.fullmatch(piece[1:])):
                break
            self._sentinels[piece[1:]] = token
        self.extra_ids = len(self._sentinels)
        self.pad_id, self.unk_id = 0, self._processor.unk_id()
        self.bos_id = self._processor.bos_id()

    @classmethod
    def load(cls, path: epath.Path) -> Self:
        """Reads a `.model` file. One of T5's size gets its 100 `<extra_id_N>`."""
        model = path.read_bytes()
        try:
            plain = cls(model)
        except RuntimeError as error:
            raise ValueError(f"{path} is no whole SentencePiece model. Copy it again.") from error
        if plain.vocab_size not in _SIZES_WITH_SENTINELS:
            return plain
        proto = _PROTO.ModelProto.FromString(model)
        user_defined = _PROTO.ModelProto.SentencePiece.USER_DEFINED
        for number in reversed(range(_SENTINELS)):
            proto.pieces.add(piece=f"▁<extra_id_{number}>", score=0.0, type=user_defined)
        return cls(proto.SerializeToString())

    @property
    def files(self) -> dict[str, bytes]:
        return {FILE: self._model}

    @property
    def vocab_size(self) -> int:
        return self._processor.get_piece_size()

    @property
    def eos_id(self) -> int | None:
        token = self._processor.eos_id()
        return None if token < 0 else token

    def without_sentinels(self) -> bytes:
        """The model as transformers takes it, which adds the sentinels itself."""
        proto = _PROTO.ModelProto.FromString(self._model)
        del proto.pieces[self.vocab_size - self.extra_ids :]
        return proto.SerializeToString()

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        encoded = self._processor.encode(list(texts))
        for index, text in enumerate(texts):
            if self._sentinels and "<extra_id_" in text:
                encoded[index] = self._encode_with_sentinels(text)
        return encoded

    def decode(self, ids: Iterable[int], /) -> str:
        # A model may have more rows than its vocabulary has pieces.
        size = self.vocab_size
        return self._processor.decode(
            [i if i < size else self.unk_id for i in self.before_eos(ids)]
        )

    def _encode_with_sentinels(self, text: str) -> list[int]:
        """SentencePiece alone would find a sentinel only after a space."""
        ids: list[int] = []
        pending = ""
        for part in _SENTINEL.split(text):
            if part in self._sentinels:
                ids += [*self._processor.encode(pending), self._sentinels[part]]
                pending = ""
            else:
                pending += part
        return ids + self._processor.encode(pending)
