"""Changes to an example's texts, between reading and tokenising."""

import dataclasses
import hashlib
import itertools
import random
from collections.abc import Iterable
from typing import Protocol

from t5x_metrics._src.data.encoders import written_target
from t5x_metrics._src.data.files.pairs import Pair

BETWEEN_SHOTS = "\n\n"


class Rewrite(Protocol):
    @property
    def settings(self) -> str:
        """Differs if any result would."""

    def __call__(self, pair: Pair, /) -> Pair: ...


class Shots:
    """Puts solved examples before each input: as text, or with no `separator` as a chat's turns.

    The draw depends on the seed and on that input alone, and never has that input itself.
    """

    def __init__(
        self, solved: Iterable[Pair], count: int, seed: int, separator: str | None
    ) -> None:
        answers = {
            pair.input: pair.target if separator is None else written_target(pair, separator)
            for pair in solved
        }
        self._solved = list(answers.items())
        self._count, self._seed, self._separator = count, seed, separator
        digest = hashlib.sha256(repr(self._solved).encode()).hexdigest()
        self.settings = f"{count} shots of {digest}, by {seed}, with {separator!r}"

    def __call__(self, pair: Pair, /) -> Pair:
        shots = self._draw(pair.input)
        between = " " if self._separator is None else self._separator
        solved = [f"{question}{between}{answer}" for question, answer in shots]
        longer = dataclasses.replace(pair, input=BETWEEN_SHOTS.join([*solved, pair.input]))
        if self._separator is None:
            texts = [*(text for shot in shots for text in shot), pair.input]
            turns = zip(itertools.cycle(["user", "assistant"]), texts)
            longer.messages = tuple({"role": role, "content": text} for role, text in turns)
        return longer

    def _draw(self, question: str) -> list[tuple[str, str]]:
        # Of this class, only `random` keeps its results from one Python to the next.
        draw, size = random.Random(f"{self._seed} {question}").random, len(self._solved)
        shots: dict[int, tuple[str, str]] = {}
        tried: set[int] = set()
        while len(shots) < self._count:
            if len(tried) == size:
                raise ValueError(
                    f"NUM_SHOTS is {self._count}, but there are only {len(shots)} other examples "
                    "to draw from. Lower it, or set SHOTS_FILE to a longer file."
                )
            tried.add(number := int(draw() * size))
            if self._solved[number][0] != question:
                shots[number] = self._solved[number]
        return list(shots.values())


class RightChoiceOnly:
    """Training reads no other choice, and tokenising them all would take most of its reading."""

    settings = "the right choice only"

    def __call__(self, pair: Pair, /) -> Pair:
        return dataclasses.replace(pair, choices=(), right_choice=None)


class UpToLastReply:
    """A chat that is trained on loses the turns that no reply follows."""

    settings = "up to the last reply"

    def __call__(self, pair: Pair, /) -> Pair:
        replies = [n for n, turn in enumerate(pair.messages) if turn["role"] == "assistant"]
        if not replies:
            raise ValueError("the chat has no turn of the assistant's to train on. Remove it.")
        turns = pair.messages[: replies[-1] + 1]
        return dataclasses.replace(pair, messages=turns, target=turns[-1]["content"])
