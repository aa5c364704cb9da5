"""A checkpoint's chat template, and where it puts each message."""

import contextlib
import copy
import datetime
import difflib
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn, Self

FIXED_TIME = "SOURCE_DATE_EPOCH"  # An environment variable, in seconds since 1970.
_DEFAULT_TIME = 1721952000  # 26 July 2024, which Llama's templates write if they get no clock.
Turn = Mapping[str, Any]
Turns = Sequence[Turn]
Span = tuple[int, int]
# Unicode keeps these for a program's own use, so no template writes them.
_MARK, _ANY_REPLY = "\ufdd1", "\ufdd2"
_MATCHES_NOTHING = "(?!)"
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    """Renders as transformers' `apply_chat_template` does, in Jinja's sandbox.

    Args:
      source: the template.
      named_tokens: those that it may use, such as `bos_token`.
      added_tokens: the texts of the tokens that may end a turn.

    Attributes:
      fixed_time: the time that it writes, if it writes any and that is not the default.
    """

    def __init__(
        self, source: str, named_tokens: Mapping[str, str], added_tokens: Collection[str]
    ) -> None:
        import jinja2.sandbox  # Only a chat pays for it.

        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(named_tokens, tools=None, documents=None)
        environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
        # Few templates mark the assistant's text, so `spans` finds it in all of them alike.
        unmarked = _GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source
        )
        try:
            parsed = environment.parse(unmarked)
            read = {name.name for name in parsed.find_all(jinja2.nodes.Name) if name.ctx == "load"}
            self._template = environment.from_string(parsed)
        except jinja2.TemplateError as error:
            raise ValueError(f"The checkpoint's chat template is not Jinja: {error}") from error
        self._arguments: Mapping[str, Any] = {}
        self._takes = read - {"messages", "add_generation_prompt"}
        self._system: Turns = ()
        self._errors = jinja2.TemplateError, TypeError, ValueError
        self.fixed_time = os.environ.get(FIXED_TIME) if "strftime_now" in source else None
        tokens = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        any_token = "|".join(map(re.escape, tokens)) or _MATCHES_NOTHING
        self._token = re.compile(any_token)
        self._end_of_turn = re.compile(rf"\s*(?:{any_token})")

    def with_arguments(self, arguments: Mapping[str, Any]) -> Self:
        for name in arguments:
            if name not in self._takes:
                nearest = difflib.get_close_matches(str(name), self._takes, n=1)
                advice = f"Did you mean {nearest[0]!r}?" if nearest else "Remove it."
                raise ValueError(
                    f"CHAT_TEMPLATE_ARGS has {name!r}, which is no argument of this checkpoint's "
                    f"chat template. {advice}"
                )
        try:
            json.dumps(dict(arguments))
        except TypeError as error:  # A run could not remember it.
            raise ValueError(f"CHAT_TEMPLATE_ARGS must hold plain values. {error}.") from None
        own = copy.copy(self)
        own._arguments = arguments
        return own

    def with_system_turn(self, turn: Turn) -> Self:
        """It goes before each chat that has none, as a part of the template."""
        own = copy.copy(self)
        own._system = [turn]
        with contextlib.suppress(ValueError):
            if _MARK in self.render([_marked(turn), {"role": "user", "content": "?"}]):
                return own
        raise ValueError(
            "This checkpoint's chat template takes no system turn. Unset SYSTEM_PROMPT, and put "
            "its words into INPUT_TEMPLATE."
        )

    def render(self, turns: Turns, *, for_reply: bool = False) -> str:
        first = () if has_system_turn(turns) else self._system
        messages = [_without(turn, "weight") for turn in (*first, *turns)]
        try:
            return self._template.render(
                self._arguments, messages=messages, add_generation_prompt=for_reply
            )
        except self._errors as error:
            raise ValueError(f"the chat template refuses these turns: {error}") from error

    def spans(self, turns: Turns, prompt: str) -> list[Span]:
        """Where each turn's content is in their prompt, which may have trimmed or changed it."""
        gaps = self.render(list(map(_marked, turns)), for_reply=True).split(_MARK)
        spans: list[Span] = []
        end = 0
        for gap, turn in zip(gaps[:-1], turns, strict=False):
            start = end + len(gap)
            for text in (turn["content"], turn["content"].strip()):
                if prompt.startswith(gap + text + gaps[len(spans) + 1], end):
                    spans.append((start, end := start + len(text)))
                    break
            else:
                break
        if len(spans) == len(turns):
            return spans
        # The template does more than trim. Finding each on its own takes a rendering for each.
        marked = ([*turns[:n], _marked(turn), *turns[n + 1 :]] for n, turn in enumerate(turns))
        return [_difference(prompt, self.render(each, for_reply=True)) for each in marked]

    def lost_part(self, turns: Turns, index: int, prompt: str, span: Span) -> str | None:
        """Names what the prompt lacks of one of its turns."""
        turn = turns[index]
        if not _holds(prompt[slice(*span)], turn["content"]):
            return "content"
        for key in other_keys(turn):
            plainer = [*turns[:index], _without(turn, key), *turns[index + 1 :]]
            if self.render(plainer, for_reply=True) == prompt:
                return key
        return None

    def reply(self, turns: Turns, prompt: str, turn: Turn) -> tuple[str, str]:
        """All that a model writes after the prompt of `turns`, and the token that ends that."""
        written = self._reply(turns, prompt, turn)
        for key in other_keys(turn):
            if self._reply(turns, prompt, _without(turn, key)) == written:
                raise lost(len(turns), turn, key)
        return written

    def _reply(self, turns: Turns, prompt: str, turn: Turn) -> tuple[str, str]:
        content = turn["content"]
        text, marked = (self.render([*turns, each]) for each in (turn, _marked(turn)))
        start, end = _difference(text, marked)
        if text.startswith(prompt):  # Then all that follows it is the model's to write.
            start = len(prompt)
        ending = self.ending_at(text, end)
        if _holds(text[start:end], content):
            return text[start:end], ending
        if _holds(text[_shared_start(text, self.render(turns)) : end], content):
            if not text.startswith(prompt):  # As when it has closed the thoughts already.
                raise lost(len(turns), turn, "content")
            return text[start:end], ending  # The prompt has its start, such as <think>.
        # DeepSeek-R1's strips all thoughts, as it is made for prompts. Its model writes them.
        shared = _shared_start(prompt, marked)
        begun = prompt[shared:]  # Such as "<think>\n".
        if not marked.startswith(_MARK, shared) or not content.startswith(begun.rstrip()):
            raise lost(len(turns), turn, "content")
        return content[_shared_start(content, begun) :], ending

    def opening_turns(self) -> list[dict[str, str]]:
        """The shortest start of a chat that it takes."""
        question = [{"role": "user", "content": "?"}]
        try:
            self.render(question, for_reply=True)
        except ValueError:
            return [{"role": "system", "content": "."}, *question]
        return question

    def around_a_reply(self) -> tuple[str, str]:
        """What follows the prompt before a reply's own text, and the token that ends the reply.

        Most templates put nothing first. Qwen 3's puts an empty block of thoughts.
        """
        turns = self.opening_turns()
        try:
            prompt = self.render(turns, for_reply=True)
            reply = {"role": "assistant", "content": _ANY_REPLY}
            text, ending = self.reply(turns, prompt, reply)
        except ValueError:  # It may insist on other turns.
            return "", ""
        return text.partition(_ANY_REPLY)[0], ending.lstrip()

    def turn_tokens(self) -> set[str]:
        """The tokens with which it opens and ends turns."""
        found: set[str] = set()
        for first in ([], ["system"]):
            turns = [_marked({"role": role}) for role in (*first, "user", "assistant", "user")]
            with contextlib.suppress(ValueError):  # It may refuse a system turn, or insist on one.
                gaps = map(self._token.findall, self.render(turns).split(_MARK))
                *before, before_reply, after_reply, _ = gaps
                # Any further tokens before a reply, such as <think>, are within its turn.
                found.update(after_reply, before_reply[: len(after_reply)])
                found.update(*(before if first else ()))
        return found

    def ending_at(self, text: str, position: int) -> str:
        """The token that ends a turn there, with any space before it, or else nothing."""
        found = self._end_of_turn.match(text, position)
        return found[0] if found else ""


def has_system_turn(turns: Turns) -> bool:
    return bool(turns) and turns[0]["role"] in ("system", "developer")


def other_keys(turn: Turn) -> list[str]:
    """Those that only the template can give a meaning, such as `reasoning_content`."""
    return [key for key in turn if key not in ("role", "content", "weight")]


def lost(index: int, turn: Turn, key: str) -> ValueError:
    if key == "content":
        return ValueError(
            f"the chat template leaves out all or part of turn {index + 1}, whose role is "
            f"{turn['role']!r}. Move that text into another turn, remove it, or use a template "
            "that writes it."
        )
    return ValueError(
        f"the chat template leaves out the {key!r} of turn {index + 1}. Write it into the "
        "turn's `content`, or remove it."
    )


def _marked(turn: Turn) -> Turn:
    return {**turn, "content": _MARK}


def _without(turn: Turn, key: str) -> Turn:
    return {name: value for name, value in turn.items() if name != key}


def _holds(text: str, content: str) -> bool:
    """Whether it has all of the content in order. A template may add to it, or respace it."""
    if content in text:
        return True
    remaining = iter(text)
    return all(character in remaining for character in "".join(content.split()))


def _difference(text: str, other: str) -> Span:
    start = _shared_start(text, other)
    return start, len(text) - _shared_start(text[start:][::-1], other[start:][::-1])


def _shared_start(a: str, b: str) -> int:
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071 - these are no paths.


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _format_now(pattern: str) -> str:
    """Not the present, or a result would depend on the day, and a run could not resume."""
    seconds = int(os.environ.get(FIXED_TIME) or _DEFAULT_TIME)
    return datetime.datetime.fromtimestamp(seconds, datetime.UTC).strftime(pattern)
