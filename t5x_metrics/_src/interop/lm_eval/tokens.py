"""From lm-eval's requests to tokens and back, by the rules of its back end for transformers.

They differ from those of our files. All white space at a context's end goes to the continuation,
whose ids are what the joint text has beyond the context's count. What is too long loses its start.
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from t5x_metrics._src.data.decoder_only import DecoderOnly
from t5x_metrics._src.data.encoders import Chat, Encoded, Encoder, Ids
from t5x_metrics._src.data.files.pairs import Pair
from t5x_metrics._src.data.kind import Kind
from t5x_metrics._src.data.tokenizers import SentencePiece, TokenizerJson
from t5x_metrics._src.data.vocabulary import Vocabulary, encode_batch

_HERE = "\ufdd3"  # Unicode keeps it for a program's own use.
Continued = tuple[Ids, Ids]  # A context, and the tokens to score after it.


class AsInLmEval:
    """An `Encoder` for whole prompts, whose predictions have no special tokens.

    Args:
      own: the model's encoder of files, which knows its vocabulary and its chat template.

    Attributes:
      cut: how many requests have lost their start.
      has_dropped_system: whether the chat template has refused a system turn.
    """

    settings, opening_ids, separator = "as in lm-eval", (), ""

    def __init__(self, kind: Kind, own: Encoder) -> None:
        self.vocabulary, self.end_id, self._own = own.vocabulary, own.end_id, own
        self.context, self._is_joined, self.cut = kind.context, isinstance(kind, DecoderOnly), 0
        self.has_dropped_system = False
        vocabulary: Any = own.vocabulary
        bos_id = getattr(vocabulary, "bos_id", None)
        self._first_id = vocabulary.eos_id if bos_id is None or bos_id < 0 else bos_id
        self._leading = list(getattr(vocabulary, "leading_ids", ()))
        self._trailing = [] if self._is_joined else [vocabulary.eos_id]
        named = vocabulary.named_tokens() if self._leading else {}
        self._bos = named.get("bos_token") or named.get("eos_token")
        self._special = _special_ids(vocabulary)

    def render(self, turns: Sequence[Mapping[str, str]], add_generation_prompt: bool = True) -> str:
        """Without that prompt, the last turn stays open for the model to go on with."""
        try:
            return self._render(turns, add_generation_prompt)
        except ValueError:
            others = [turn for turn in turns if turn["role"] != "system"]
            if len(others) == len(turns):
                raise
            self.has_dropped_system = True
            return self._render(others, add_generation_prompt)

    def _render(self, turns: Sequence[Mapping[str, str]], add_generation_prompt: bool) -> str:
        assert isinstance(self._own, Chat)
        if add_generation_prompt:
            return self._own.template.render(turns, for_reply=True)
        last = {**turns[-1], "content": f"{turns[-1]['content']}{_HERE} "}
        text, found, rest = self._own.template.render([*turns[:-1], last]).rpartition(_HERE)
        if not found:
            raise ValueError("the chat template leaves out the start of the reply")
        return text if rest.startswith(" ") else text.rstrip()  # As the template trims.

    def encode(self, pairs: Sequence[Pair]) -> list[Encoded]:
        return [self.prompt(pair.input, 0) for pair in pairs]

    def decode(self, ids: Iterable[int], /) -> str:
        ends = self.vocabulary.eos_id, self.end_id
        written = itertools.takewhile(lambda token: token not in ends, ids)
        return self.vocabulary.decode(token for token in written if token not in self._special)

    def answer(self, input_text: str, decoded: str) -> str:
        return decoded

    def example(self, context: Ids, continuations: Sequence[Ids]) -> Encoded:
        """A decoder's choices end in an EOS that is not scored. A T5's would be, so it has none."""
        ending: Any = [self.vocabulary.eos_id] if self._is_joined else []
        choices = [[*ids, *ending] for ids in continuations]
        return Encoded(context, choices[0], choices=choices)

    def prompt(self, text: str, room: int) -> Encoded:
        """It leaves that `room` for the prediction."""
        if room >= self.context:
            raise ValueError(
                f"it lets a prediction have {room:,} tokens, and the model's context holds "
                f"{self.context:,}. Set a lower MAX_DECODE_LENGTH."
            )
        ids = self._whole([text])[0] or [self._first_id]
        return Encoded(self._last(ids, self.context - room), [0])

    def continued(self, requests: Sequence[tuple[str, str]]) -> list[Continued]:
        """Takes contexts with their continuations."""
        contexts = list(dict.fromkeys(context.rstrip() for context, _ in requests))
        context_ids = dict(zip(contexts, self._whole(contexts), strict=True))
        wholes = self._whole(["".join(each) for each in requests]) if self._is_joined else None
        found: list[Continued] = []
        for number, (context, text) in enumerate(requests):
            before = context_ids[context.rstrip()]
            if not context:
                before, ids = [self._first_id], list(self.vocabulary.encode(text))
                ids = ids[1:] if ids[:1] == before else ids
            elif wholes:
                ids = wholes[number][len(before) :]
            else:
                ids = list(self.vocabulary.encode(context[len(context.rstrip()) :] + text))
            if not before or not 0 < len(ids) <= self.context:
                raise ValueError(
                    f"{text[:60]!r} has {len(ids):,} tokens of its own, after {len(before):,} of "
                    "context. Each needs one at least, and the model must hold the continuation."
                )
            found.append((self._last(before, self.context + 1 - len(ids)), ids))
        return found

    def rolling(self, text: str) -> list[Continued]:
        """Windows that score each token once."""
        windows = get_rolling_token_windows(self._whole([text])[0], self._first_id, self.context, 1)
        return list(map(make_disjoint_window, windows))

    def _whole(self, texts: Sequence[str]) -> list[list[int]]:
        """With what the tokeniser puts around a text, unless a template has written the BOS."""
        return [
            [*ids] if self._bos and text.startswith(self._bos) else self._around(ids)
            for text, ids in zip(texts, encode_batch(self.vocabulary, texts), strict=True)
        ]

    def _around(self, ids: Ids) -> list[int]:
        return [*self._leading, *ids, *self._trailing]

    def _last(self, ids: Ids, count: int) -> Ids:
        self.cut += len(ids) > count
        return ids[-count:]


def _special_ids(vocabulary: Vocabulary) -> set[int | None]:
    found = {getattr(vocabulary, name, None) for name in ("pad_id", "unk_id", "bos_id")}
    if isinstance(vocabulary, TokenizerJson):
        found |= set(map(vocabulary.token_id, vocabulary.special_tokens()))
    elif isinstance(vocabulary, SentencePiece):
        found |= set(list(vocabulary.added.values())[: vocabulary.extra_ids])
    return found
