"""Hugging Face's `tokenizer.json`."""

import functools
import json
from collections.abc import Iterable, Sequence
from typing import Any, Self

import numpy as np
import tokenizers
from etils import epath

from t5x_metrics._src.data.chat import ChatTemplate
from t5x_metrics._src.data.vocabulary import StoredVocabulary

FILE, SETTINGS_FILE = "tokenizer.json", "tokenizer_config.json"
TEMPLATE_FILE = "chat_template.jinja"
AS_TEXT = "\ufdd0"  # Unicode keeps it for a program's own use: see `spelling`.
_ENDS = ("bos_token", "eos_token")


class TokenizerJson(StoredVocabulary):
    """Gives transformers' ids. `settings` name the special tokens. The last two may be absent."""

    def __init__(
        self, definition: bytes, settings: bytes | None, template: bytes | None = None
    ) -> None:
        given = {FILE: definition, SETTINGS_FILE: settings, TEMPLATE_FILE: template}
        self._files = {name: content for name, content in given.items() if content is not None}
        self._settings = json.loads(settings or "{}")
        self._tokenizer = tokenizers.Tokenizer.from_buffer(definition)
        # A file keeps those of its last use, and would cut or pad every text.
        self._tokenizer.no_truncation()
        self._tokenizer.no_padding()
        self.pad_id = self._special_id("pad_token")
        self.unk_id = self._special_id("unk_token")
        self.bos_id = self._special_id("bos_token")
        self._eos_id = self._special_id("eos_token")
        self.leading_ids, self.trailing_ids = self._ids_around_a_text()
        if self._eos_id is None and self.trailing_ids:  # As T5's does, it appends its EOS.
            self._eos_id = self.trailing_ids[-1]

    @classmethod
    def load(cls, path: epath.Path) -> Self:
        def beside(name: str) -> bytes | None:
            file = path.parent / name
            return file.read_bytes() if file.exists() else None

        try:
            loaded = cls(path.read_bytes(), beside(SETTINGS_FILE), beside(TEMPLATE_FILE))
            if loaded.eos_id is None:
                return loaded._with_ends_of(json.loads(beside("config.json") or "{}"))
            return loaded
        except ValueError as error:
            raise ValueError(
                f"{path} or its {SETTINGS_FILE} cannot be read ({error}). Save the tokeniser again."
            ) from error

    @property
    def files(self) -> dict[str, bytes]:
        return dict(self._files)

    @property
    def vocab_size(self) -> int:
        return self._tokenizer.get_vocab_size()

    @property
    def size_before_added(self) -> int:
        added, size = self._tokenizer.get_added_tokens_decoder(), self.vocab_size
        while size - 1 in added:
            size -= 1
        return size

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

    def encode_with_offsets(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """Also returns the characters at which each token starts and ends."""
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    @functools.cached_property
    def spelling(self) -> Self:
        """The same, but an added token with `AS_TEXT` inside it is spelt out as ordinary text."""
        definition = json.loads(self._files[FILE])
        removal = {"type": "Replace", "pattern": {"String": AS_TEXT}, "content": ""}
        steps = [removal, *filter(None, [definition.get("normalizer")])]
        definition["normalizer"] = {"type": "Sequence", "normalizers": steps}
        for token in definition["added_tokens"]:  # Then they are looked for before the removal.
            token["normalized"] = False
        return type(self)(json.dumps(definition).encode(), self._files.get(SETTINGS_FILE))

    def token_id(self, text: str) -> int | None:
        return self._tokenizer.token_to_id(text)

    def named_tokens(self) -> dict[str, str]:
        names = [name for name in self._settings if name.endswith("_token")]
        return {name: text for name in names if (text := self._special_text(name))}

    def special_tokens(self) -> set[str]:
        added = self._tokenizer.get_added_tokens_decoder().values()
        return {token.content for token in added if token.special}

    def chat_template(self) -> ChatTemplate | None:
        source = self._files.get(TEMPLATE_FILE, b"").decode() or self._settings.get("chat_template")
        if isinstance(source, list):  # Of several, one is for a plain chat.
            source = {each["name"]: each["template"] for each in source}.get("default")
        if not source:
            return None
        named = self.named_tokens()
        added = [token.content for token in self._tokenizer.get_added_tokens_decoder().values()]
        return ChatTemplate(source, named, {*added, *named.values()})

    def _special_text(self, name: str) -> str | None:
        token = self._settings.get(name)
        if isinstance(token, dict):
            token = token["content"]
        return token if isinstance(token, str) else None

    def _special_id(self, name: str) -> int | None:
        token = self._special_text(name)
        return None if token is None else self._tokenizer.token_to_id(token)

    def _ids_around_a_text(self) -> tuple[list[int], list[int]]:
        text = self._tokenizer.id_to_token(self.vocab_size - 1) or "a"
        encoding = self._tokenizer.encode(text)
        own = [n for n, sequence in enumerate(encoding.sequence_ids) if sequence is not None]
        return (encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]) if own else ([], [])

    def _with_ends_of(self, description: dict[str, Any]) -> Self:
        """GPT-2's tokeniser does not name them, and its model's config does."""
        settings = dict(self._settings)
        for name in _ENDS:
            ids = np.ravel(description.get(f"{name}_id", [])).tolist()
            if ids and ids[0] is not None and not settings.get(name):
                settings[name] = self._tokenizer.id_to_token(ids[0])
        content = json.dumps(settings, indent=2).encode()
        return type(self)(self._files[FILE], content, self._files.get(TEMPLATE_FILE))


def has_tokens_beyond(path: epath.Path, size: int) -> bool:
    try:
        added = json.loads(path.read_bytes()).get("added_tokens", [])
    except ValueError as error:
        raise ValueError(f"{path} cannot be read ({error}). Save the tokeniser again.") from error
    return any(token["id"] >= size for token in added)
