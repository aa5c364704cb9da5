"""SentencePiece models, with T5's sentinels."""

import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, Self

import sentencepiece
from etils import epath
from google.protobuf.message import DecodeError
from sentencepiece import sentencepiece_model_pb2

from t5x_metrics._src.data.vocabulary import StoredVocabulary

FILE, ADDED_FILE = "spiece.model", "added_tokens.json"
SENTINEL = r"<extra_id_\d+>"
_PROTO: Any = sentencepiece_model_pb2


def sentinel_count(pieces: int) -> int:
    """T5's and mT5's vocabularies get 100 `<extra_id_N>` after their pieces."""
    return 100 if pieces in (32_000, 250_000) else 0


def size_of(path: epath.Path) -> int:
    """Of a `.model` file with its sentinels. It is quicker than loading it."""
    return len(_read_with_sentinels(path).pieces)


def _read_with_sentinels(path: epath.Path) -> Any:
    try:
        proto = _PROTO.ModelProto.FromString(path.read_bytes())
    except DecodeError:
        proto = _PROTO.ModelProto()
    if not proto.HasField("trainer_spec"):  # It follows the pieces.
        raise ValueError(f"{path} is no whole SentencePiece model. Copy it again.")
    user_defined = _PROTO.ModelProto.SentencePiece.USER_DEFINED
    for number in reversed(range(sentinel_count(len(proto.pieces)))):
        proto.pieces.add(piece=f"▁<extra_id_{number}>", score=0.0, type=user_defined)
    return proto


class SentencePiece(StoredVocabulary):
    """Sentinels are pieces at the end of the model, as in seqio's `SentencePieceVocabulary`.

    Args:
      model: a `.model` file's content.
      added_tokens: that of the file in which transformers 4 lists what `add_tokens` added.

    Attributes:
      added: by its text, the id of each sentinel and added token, in the order of the ids.
      extra_ids: how many sentinels there are.
      tokenizer, sp_model: as seqio's vocabulary has them, for a model that is given this one.
    """

    def __init__(self, model: bytes, added_tokens: bytes | None = None) -> None:
        self.sp_model, self._added_tokens = model, added_tokens
        self.tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model)
        self._pieces = self.tokenizer.get_piece_size()
        self.pad_id, self.unk_id = 0, self.tokenizer.unk_id()
        self.bos_id = self.tokenizer.bos_id()
        sentinels = {}
        for token in reversed(range(self._pieces)):
            piece = self.tokenizer.id_to_piece(token)
            if not re.fullmatch(f"▁{SENTINEL}", piece):
                break
            sentinels[piece.removeprefix("▁")] = token
        self.extra_ids = len(sentinels)
        listed = json.loads(added_tokens or "{}")
        self._beyond = {token: text for text, token in listed.items() if token >= self._pieces}
        added = sentinels | {text: token for token, text in self._beyond.items()}
        self.added = dict(sorted(added.items(), key=lambda item: item[1]))
        longest_first = sorted(self.added, key=len, reverse=True)
        self._added_pattern = re.compile(f"({'|'.join(map(re.escape, longest_first))})")

    @classmethod
    def load(cls, path: epath.Path) -> Self:
        """Reads a `.model` file. One of T5's size gets its sentinels."""
        model = _read_with_sentinels(path).SerializeToString()
        added = path.parent / ADDED_FILE
        return cls(model, added.read_bytes() if path.name == FILE and added.exists() else None)

    @property
    def files(self) -> dict[str, bytes]:
        if self._added_tokens is None or not self._beyond:
            return {FILE: self.sp_model}
        return {FILE: self.sp_model, ADDED_FILE: self._added_tokens}

    @property
    def vocab_size(self) -> int:
        return max(self._beyond, default=self._pieces - 1) + 1

    @property
    def eos_id(self) -> int | None:
        token = self.tokenizer.eos_id()
        return None if token < 0 else token

    def without_sentinels(self) -> bytes:
        """The model as transformers takes it, which adds the sentinels itself."""
        proto = _PROTO.ModelProto.FromString(self.sp_model)
        del proto.pieces[self._pieces - self.extra_ids :]
        return proto.SerializeToString()

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        encode = self.tokenizer.encode  # For a list it starts threads, which outweighs one text.
        encoded = [encode(texts[0])] if len(texts) == 1 else encode(list(texts))
        for index, text in enumerate(texts):
            if self.added and self._added_pattern.search(text):
                encoded[index] = self._encode_around_added(text)
        return encoded

    def decode(self, ids: Iterable[int], /) -> str:
        parts = []
        for is_added, run in itertools.groupby(self.before_eos(ids), self._beyond.__contains__):
            if is_added:
                parts += [self._beyond[token] for token in run]
            else:  # A model may have more rows than its vocabulary has pieces.
                unknown = self.tokenizer.unk_id()
                known = [token if token < self._pieces else unknown for token in run]
                parts.append(self.tokenizer.decode(known))
        return " ".join(parts)

    def _encode_around_added(self, text: str) -> list[int]:
        """As in transformers. SentencePiece alone would find a sentinel only after a space."""
        ids: list[int] = []
        for part in self._added_pattern.split(text):
            ids += [self.added[part]] if part in self.added else self.tokenizer.encode(part)
        return ids
