"""Hugging Face's `tokenizer.json`."""

import json
from collections.abc import Iterable, Sequence
from typing import Self

import tokenizers
from etils import epath

from t5x_metrics._src.data.vocabulary import StoredVocabulary

FILE, SETTINGS_FILE = "tokenizer.json", "tokenizer_config.json"


class TokenizerJson(StoredVocabulary):
    """Gives transformers' ids. `settings` name the special tokens, and may be absent."""

    def __init__(self, definition: bytes, settings: bytes | None) -> None:
        self._definition, self._settings = definition, settings
        self._tokenizer = tokenizers.Tokenizer.from_buffer(definition)
        # A file keeps those of its last use, and would cut or pad every text.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.pad_id = self._special_id("pad_token")
        self.unk_id = self._special_id("unk_token")
        self.bos_id = self._special_id("bos_token")
        self._eos_id = self._special_id("eos_token")
        if self._eos_id is None:
            self._eos_id = self._appended_id()

    @classmethod
    def load(cls, path: epath.Path) -> Self:
        settings = path.parent / SETTINGS_FILE
        try:
            return cls(path.read_bytes(), settings.read_bytes() if settings.exists() else None)
        except ValueError as error:
            raise ValueError(
                f"{path} or its {SETTINGS_FILE} cannot be read ({error}). Save the tokeniser again."
            ) from error

    @property
    def files(self) -> dict[str, bytes]:
        if self._settings is None:
            return {FILE: self._definition}
        return {FILE: self._definition, SETTINGS_FILE: self._settings}

    @property
    def vocab_size(self) -> int:
        return self._tokenizer.get_vocab_size()

    @property
    def eos_id(self) -> int | None:
        return self._eos_id

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self._tokenizer.encode_batch_fast(list(texts), add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def decode(self, ids: Iterable[int], /) -> str:
        # Other special tokens stay, since a target may have a sentinel.
        kept = [token for token in self.before_eos(ids) if token != self.pad_id]
        return self._tokenizer.decode(kept, skip_special_tokens=False)

    def _special_id(self, name: str) -> int | None:
        token = json.loads(self._settings or "{}").get(name)
        if isinstance(token, dict):
            token = token["content"]
        return None if token is None else self._tokenizer.token_to_id(token)

    def _appended_id(self) -> int | None:
        """The token that the tokeniser puts after every text, as T5's does its EOS."""
        encoding = self._tokenizer.encode("a")
        if encoding.ids and encoding.special_tokens_mask[-1]:
            return encoding.ids[-1]
        return None


def has_tokens_beyond(path: epath.Path, size: int) -> bool:
    try:
        added = json.loads(path.read_bytes()).get("added_tokens", [])
    except ValueError as error:
        raise ValueError(f"{path} cannot be read ({error}). Save the tokeniser again.") from error
    return any(token["id"] >= size for token in added)
