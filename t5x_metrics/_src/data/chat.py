"""A checkpoint's chat template, and where it puts the assistant's turns."""

import datetime
import functools
import json
import logging
import os
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox

_logger = logging.getLogger(__name__)
FIXED_TIME = "SOURCE_DATE_EPOCH"  # An environment variable, in seconds since 1970.
Turns = Sequence[Mapping[str, Any]]
_MARK = "\U0010fffd"  # For private use, so no template writes it.
_MATCHES_NOTHING = "(?!)"
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    """Renders as transformers' `apply_chat_template` does, in Jinja's sandbox.

    Args:
      source: the template.
      named_tokens: those that it may use, such as `bos_token`.
      added_tokens: the texts of the tokens that may end a turn.

    Attributes:
      fixed_time: the time that it writes, if it writes any and that is not the present.
    """

    def __init__(
        self, source: str, named_tokens: Mapping[str, str], added_tokens: Collection[str]
    ) -> None:
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals.update(named_tokens, tools=None, documents=None)
        environment.globals.update(raise_exception=_refuse, strftime_now=_format_now)
        # Few templates mark the assistant's text, so `span_of` finds it in all of them alike.
        unmarked = _GENERATION_TAG.sub(
            lambda tag: tag[1] + ("endif" if tag[2] else "if true") + tag[3], source
        )
        try:
            self._template = environment.from_string(unmarked)
        except jinja2.TemplateError as error:
            raise ValueError(f"The checkpoint's chat template is not Jinja: {error}") from error
        self.fixed_time = os.environ.get(FIXED_TIME) if "strftime_now" in source else None
        tokens = sorted(filter(str.strip, added_tokens), key=len, reverse=True)
        any_token = "|".join(map(re.escape, tokens)) or _MATCHES_NOTHING
        self._end_of_turn = re.compile(rf"\s*(?:{any_token})")

    def render(self, turns: Turns, *, for_reply: bool = False) -> str:
        try:
            return self._template.render(messages=list(turns), add_generation_prompt=for_reply)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses these turns: {error}") from error

    def span_of(self, index: int, turns: Turns, *, for_reply: bool = False) -> tuple[int, int]:
        """Where a turn's content is in the rendered text, which may have trimmed or changed it."""
        text = self.render(turns, for_reply=for_reply)
        replaced = [*turns[:index], {**turns[index], "content": _MARK}, *turns[index + 1 :]]
        marked = self.render(replaced, for_reply=for_reply)
        start = _shared_start(text, marked)
        return start, len(text) - _shared_end(text[start:], marked[start:])

    def around_a_reply(self) -> tuple[str, str]:
        """What follows the prompt before a reply's own text, and the token that ends the reply.

        Most templates put nothing first. Qwen 3's puts an empty block of thoughts.
        """
        question = [{"role": "user", "content": "?"}]
        try:
            prompt = self.render(question, for_reply=True)
            text = self.render([*question, {"role": "assistant", "content": _MARK}])
        except ValueError:  # It may insist on other turns.
            return "", ""
        before, _, after = text.partition(_MARK)
        opening = before.removeprefix(prompt) if before.startswith(prompt) else ""
        return opening, self.ending_at(after, 0).lstrip()

    def ending_at(self, text: str, position: int) -> str:
        """The token that ends a turn there, with any space before it, or else nothing."""
        found = self._end_of_turn.match(text, position)
        return found[0] if found else ""


def _shared_start(a: str, b: str) -> int:
    return len(os.path.commonprefix([a, b]))  # noqa: RUF071 - these are no paths.


def _shared_end(a: str, b: str) -> int:
    return _shared_start(a[::-1], b[::-1])


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _format_now(pattern: str) -> str:
    return _now(os.environ.get(FIXED_TIME)).strftime(pattern)


@functools.cache  # All of a command's examples get the same date, and one warning.
def _now(seconds: str | None) -> datetime.datetime:
    if seconds:
        return datetime.datetime.fromtimestamp(int(seconds), datetime.UTC)
    now = datetime.datetime.now()
    _logger.warning(
        "The chat template writes today's date, so results depend on the day that a file is first "
        "read. To repeat or resume them anywhere, set %s=%d in the environment.",
        FIXED_TIME,
        now.replace(tzinfo=datetime.UTC).timestamp(),
    )
    return now
