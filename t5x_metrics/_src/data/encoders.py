"""Turns texts into an example's tokens, in the way that each kind of model reads them."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from t5x_metrics._src.data.files.pairs import Pair
from t5x_metrics._src.data.vocabularies.tokenizer_json import TokenizerJson
from t5x_metrics._src.data.vocabulary import StoredVocabulary, Vocabulary, encode_batch

Ids = Sequence[int]
Turns = Sequence[Mapping[str, str]]


class Encoded(NamedTuple):
    """As an `Example`. Each of the `choices` could stand in the place of `targets`.

    `template_inputs` are the positions in `inputs` that a chat's template wrote, and no message.
    """

    inputs: Ids
    targets: Ids
    trained_inputs: Ids = ()
    choices: Sequence[Ids] = ()
    template_inputs: Ids = ()


class Encoder(Protocol):
    @property
    def vocabulary(self) -> Vocabulary: ...

    @property
    def settings(self) -> str:
        """Differs if, with the same vocabulary, any text's tokens would."""

    @property
    def opening_ids(self) -> Ids:
        """A target that starts with these is scored after them, since they are not its own."""

    def encode(self, pairs: Sequence[Pair]) -> list[Encoded]: ...

    def answer(self, input_text: str, decoded: str) -> str:
        """Takes away what only joins a prediction to its input."""


class Apart:
    """For an encoder-decoder: each text on its own, and then EOS."""

    settings, opening_ids = "apart", ()

    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary, self._eos_id = vocabulary, _eos_id(vocabulary)

    def encode(self, pairs: Sequence[Pair]) -> list[Encoded]:
        inputs = self._encode([pair.input for pair in pairs])
        targets = self._encode([pair.target for pair in pairs])
        choices = [self._encode(pair.choices) if pair.choices else () for pair in pairs]
        return [Encoded(i, t, choices=c) for i, t, c in zip(inputs, targets, choices, strict=True)]

    def answer(self, input_text: str, decoded: str) -> str:
        return decoded

    def _encode(self, texts: Sequence[str]) -> list[Ids]:
        return [[*ids, self._eos_id] for ids in encode_batch(self.vocabulary, texts)]


class Joined:
    """For a decoder: the target goes on from the input, and EOS ends it.

    An input's tokens never depend on its target, so they are the same in training, scoring and
    decoding. Spaces at its end go to the target, since tokens carry the space before them.
    """

    opening_ids = ()

    def __init__(self, vocabulary: Vocabulary, separator: str = " ") -> None:
        if not isinstance(separator, str):
            raise ValueError(f"TARGET_SEPARATOR must be a text, such as ' ', not {separator!r}.")
        self.vocabulary, self.separator = vocabulary, separator
        self._eos_id = _eos_id(vocabulary)
        self.settings = f"joined by {separator!r}"

    def encode(self, pairs: Sequence[Pair]) -> list[Encoded]:
        prompts = [pair.input.rstrip(" ") for pair in pairs]
        prompt_ids = encode_batch(self.vocabulary, prompts)
        encoded = []
        for pair, prompt, ids in zip(pairs, prompts, prompt_ids, strict=True):
            answers = [written_target(pair, self.separator), *pair.choices]
            texts = [self._joint(pair.input) + text for text in answers]
            inputs = with_start(self.vocabulary, ids)
            found = continuations(self.vocabulary, prompt, ids, texts)
            if not ids:  # A document may have been saved with its BOS.
                found = [_without_start(inputs, each) for each in found]
            target, *choices = ([*each, self._eos_id] for each in found)
            encoded.append(Encoded(inputs, target, choices=choices))
        return encoded

    def answer(self, input_text: str, decoded: str) -> str:
        joint = self._joint(input_text)
        if not decoded.startswith(joint):  # Some vocabularies drop a text's first space.
            joint = joint.removeprefix(" ")
        return decoded.removeprefix(joint)

    def _joint(self, input_text: str) -> str:
        spaces = input_text[len(input_text.rstrip(" ")) :]
        return spaces + self.separator if input_text else ""


class Chat:
    """Turns under the checkpoint's template, which alone decides on a BOS.

    The inputs are all that comes before the last reply. That reply ends with its end of turn.

    Attributes:
      end_of_turn: that token's text, if the template has one.
    """

    def __init__(self, vocabulary: Vocabulary) -> None:
        template = vocabulary.chat_template() if isinstance(vocabulary, TokenizerJson) else None
        if template is None or not isinstance(vocabulary, TokenizerJson):
            raise ValueError(
                "CHAT and MESSAGES need a chat template, and this checkpoint's tokeniser has none. "
                "Use its instruction-tuned form, or put a chat_template.jinja beside its "
                "tokenizer.json."
            )
        self.vocabulary, self._template = vocabulary, template
        self._eos_id = _eos_id(vocabulary)
        self.settings = f"chat at {template.fixed_time}"
        self._opening, self.end_of_turn = template.around_a_reply()
        self.opening_ids = vocabulary.encode(self._opening.rstrip(" "))

    def encode(self, pairs: Sequence[Pair]) -> list[Encoded]:
        return [self._encode(pair) for pair in pairs]

    def answer(self, input_text: str, decoded: str) -> str:
        # A base model's config does not list the end of a turn as an EOS.
        reply = decoded.partition(self.end_of_turn)[0] if self.end_of_turn else decoded
        return reply.removeprefix(self._opening)

    def _encode(self, pair: Pair) -> Encoded:
        turns = list(pair.messages) or [{"role": "user", "content": pair.input}]
        if turns[-1]["role"] == "assistant":
            turns.pop()
        prompt = self._template.render(turns, for_reply=True)
        ids, offsets = self.vocabulary.encode_with_offsets(prompt)
        trained = [
            position
            for start, end in self._earlier_replies(turns, prompt)
            for position, (first, last) in enumerate(offsets)
            if first < end and last > start
        ]
        target, *choices = (
            self._reply(turns, prompt, ids, text) for text in (pair.target, *pair.choices)
        )
        spans = [self._template.span_of(n, turns, for_reply=True) for n in range(len(turns))]
        template = [
            position
            for position, (first, last) in enumerate(offsets)
            if not any(
                start < last <= end and not prompt[first:start].strip(" ") for start, end in spans
            )
        ]
        return Encoded(ids or with_start(self.vocabulary, ids), target, trained, choices, template)

    def _earlier_replies(self, turns: Turns, prompt: str) -> list[tuple[int, int]]:
        spans = []
        for index, turn in enumerate(turns):
            if turn["role"] == "assistant":
                start, end = self._template.span_of(index, turns, for_reply=True)
                spans.append((start, end + len(self._template.ending_at(prompt, end))))
        return spans

    def _reply(self, turns: Turns, prompt: str, prompt_ids: Ids, content: str) -> Ids:
        whole = [*turns, {"role": "assistant", "content": content}]
        text = self._template.render(whole)
        start, end = self._template.span_of(len(turns), whole)
        if text.startswith(prompt):  # Then all that follows it is the model's to write.
            start = len(prompt)
        ending = self._template.ending_at(text, end)
        (ids,) = continuations(self.vocabulary, prompt, prompt_ids, [text[start:end] + ending])
        return ids if ending else [*ids, self._eos_id]


def written_target(pair: Pair, separator: str) -> str:
    """After a separator, mere spaces before a target come from how the file was laid out."""
    keeps_indent = "\n" in pair.indent or not separator
    return pair.indent + pair.target if keeps_indent else pair.target


def continuations(
    vocabulary: Vocabulary, prompt: str, prompt_ids: Ids, texts: Sequence[str]
) -> list[Ids]:
    """The tokens of each text where it follows `prompt`."""
    size, found = len(prompt_ids), []
    wholes = encode_batch(vocabulary, [prompt + text for text in texts])
    for text, whole in zip(texts, wholes, strict=True):
        if list(whole[:size]) == list(prompt_ids):
            found.append(whole[size:])
            continue
        # A token spans both. On its own, the text may get the space that starts a sentence.
        alone = vocabulary.encode(text)
        if _decode_all(vocabulary, [*prompt_ids, *alone]) != _decode_all(vocabulary, whole):
            alone = vocabulary.encode(f"\n{text}")[len(vocabulary.encode("\n")) :] or alone
        found.append(alone)
    return found


def _decode_all(vocabulary: Vocabulary, ids: Ids) -> str:
    """`decode` would stop at the EOS that ends a chat's first turn."""
    return vocabulary.decode([token for token in ids if token != vocabulary.eos_id])


def with_start(vocabulary: Vocabulary, ids: Ids) -> Ids:
    """Adds the BOS that the tokeniser would. A document follows BOS in any case, or else EOS."""
    if not isinstance(vocabulary, StoredVocabulary):
        return ids if len(ids) else [_eos_id(vocabulary)]
    leading = vocabulary.leading_ids
    if list(ids[: len(leading)]) != list(leading):  # Else the user's template has written it.
        return [*leading, *ids]
    if ids:
        return ids
    bos_id = vocabulary.bos_id
    return [_eos_id(vocabulary) if bos_id is None or bos_id < 0 else bos_id]


def _without_start(start: Ids, ids: Ids) -> Ids:
    return ids[len(start) :] if list(ids[: len(start)]) == list(start) else ids


def _eos_id(vocabulary: Vocabulary) -> int:
    if vocabulary.eos_id is None:
        raise ValueError(
            "The vocabulary has no EOS token, which ends each text. For a tokenizer.json, name it "
            "as `eos_token` in a tokenizer_config.json beside it."
        )
    return vocabulary.eos_id
