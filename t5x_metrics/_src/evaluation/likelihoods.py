"""Scores each example's target, or each of its choices, token by token."""

import array
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from t5x_metrics._src.data.encoders import with_start
from t5x_metrics._src.data.layouts import EncoderDecoder
from t5x_metrics._src.data.source import FEATURES, Example
from t5x_metrics._src.evaluation.examples import TextExamples
from t5x_metrics._src.evaluation.model_pass import Outputs
from t5x_metrics._src.evaluation.rows import Row
from t5x_metrics._src.evaluation.settings import Widths

_MOST_IN_BRANCHES = 256  # Tokens. With more, attention costs more than a shared prompt saves.


class _Request(NamedTuple):
    """One row: a prompt, and the tokens to score after it, by the number of their choice."""

    prompt: np.ndarray
    branches: dict[int, np.ndarray]


class Likelihoods:
    """`Features` in which an example takes as many rows as it needs.

    A decoder reads a prompt once for all its choices, and a long target in rolling windows. Its
    row is one text, which `lengths` counts as the input.
    """

    def __init__(self, task: TextExamples) -> None:
        self._task, self._is_decoder = task, task.model.is_decoder_only
        self._requests = functools.lru_cache(1)(self._make_requests)
        if self._is_decoder:
            self._start = with_start(task.encoder.vocabulary, [])
            task.require_room(self._room_before(task.sizes["targets"]), "its target")
        sizes, counts = array.array("i"), array.array("i")
        for number in range(len(task)):
            requests = self._requests(number)
            counts.append(len(requests))
            sizes.extend(size for request in requests for size in self._sizes(request))
        self._starts = np.concatenate([[0], np.cumsum(counts)])
        self.lengths = np.array(sizes).reshape(-1, 2)
        self.limits = tuple(self.lengths.max(axis=0).tolist())
        self.digest = f"{task.tokenized.digest} {len(task)} {task.limits} {task.settings.cut_start}"

    def example_of(self, row: int) -> int:
        return int(np.searchsorted(self._starts, row, "right")) - 1

    def batch(self, numbers: np.ndarray, widths: Widths) -> dict[str, np.ndarray]:
        requests = []
        for row in numbers.tolist():
            number = self.example_of(row)
            requests.append(self._requests(number)[row - self._starts[number]])
        if self._is_decoder:
            return _decoder_batch(requests, widths[0], self._task.tokenized.has_choices)
        lengths = dict(zip(FEATURES, widths, strict=True))
        layout = EncoderDecoder(lengths, pack=False, with_lengths=self._task.tokenized.uses_id_0)
        return layout.to_batch([[Example(r.prompt, *r.branches.values())] for r in requests])

    def by_example(self, outputs: Iterable[Outputs]) -> Iterator[list[Row]]:
        """Takes the rows' outputs in order. Yields the fields of each example's choices."""
        remaining = iter(outputs)
        for number in range(len(self._task)):
            found: dict[int, Row] = {}
            requests = self._requests(number)
            for request in requests:
                output = next(remaining)
                start = len(request.prompt) - 1 if self._is_decoder else 0
                for choice, tokens in request.branches.items():
                    fields = found.setdefault(choice, {"score": 0.0, "scored_tokens": 0})
                    _add(fields, output, slice(start, start + len(tokens)))
                    start += len(tokens)
            yield [found[choice] for choice in sorted(found)]

    def _make_requests(self, number: int) -> list[_Request]:
        task = self._task
        example = task.tokenized[number]
        choices = task.tokenized.choices(number) or [example.targets]
        if not self._is_decoder:
            inputs, targets, *_ = task.cut(example)
            if not task.tokenized.has_choices:  # Choices that are cut might no longer differ.
                choices = [targets]
            return [_Request(inputs, {n: choice}) for n, choice in enumerate(choices)]

        window = task.model.context
        if np.array_equal(example.inputs, self._start):  # A document.
            window = min(window, task.settings.lengths.get("targets", window))
        requests: list[_Request] = []
        may_share = task.model.score_tokens is not None  # Else a row has one score.
        for choice, tokens in enumerate(choices):
            inputs = task.cut(example, int(self._room_before(np.array(len(tokens))))).inputs
            prompt, target, *_ = _after_opening(inputs, tokens, task.encoder.opening_ids)
            target = target[:-1]  # A score covers no EOS.
            for request in _windows(prompt, target, window, choice):
                if may_share and requests and _can_share(requests[-1], request):
                    requests[-1].branches.update(request.branches)
                else:
                    requests.append(request)
        return requests

    def _room_before(self, targets: np.ndarray) -> np.ndarray:
        """For the inputs of targets of these sizes, which count an EOS that is not scored.

        A target rolls on in windows after a document's one token, or after half a context of an
        input that may be cut.
        """
        context, may_cut = self._task.model.context, self._task.settings.cut_start is not None
        return np.maximum(context + 2 - targets, max(context // 2, 1) if may_cut else 1)

    def _sizes(self, request: _Request) -> tuple[int, int]:
        scored = sum(map(len, request.branches.values()))
        if self._is_decoder:
            return max(len(request.prompt) - 1 + scored, 1), 0
        return len(request.prompt), scored


def _after_opening(inputs: np.ndarray, targets: np.ndarray, opening: Sequence[int]) -> Example:
    """What a chat template puts before a reply is read, and not scored."""
    size = len(opening)
    if size and np.array_equal(targets[:size], opening):
        return Example(np.concatenate([inputs, targets[:size]]), targets[size:])
    return Example(inputs, targets)


def _windows(prompt: np.ndarray, target: np.ndarray, width: int, choice: int) -> Iterator[_Request]:
    """Each token is scored once, and the last window reads as far back as it can."""
    tokens, start = np.concatenate([prompt, target]), len(prompt)
    for end in [*range(width + 1, len(tokens), width), len(tokens)]:
        yield _Request(tokens[max(0, end - 1 - width) : start], {choice: tokens[start:end]})
        start = end


def _can_share(row: _Request, other: _Request) -> bool:
    size = sum(map(len, [*row.branches.values(), *other.branches.values()]))
    is_another_choice = row.branches.keys().isdisjoint(other.branches)
    return (
        is_another_choice and size <= _MOST_IN_BRANCHES and np.array_equal(row.prompt, other.prompt)
    )


def _decoder_batch(
    requests: list[_Request], width: int, has_branches: bool
) -> dict[str, np.ndarray]:
    """Each branch starts with the prompt's last token, from which its first is predicted."""
    inputs, positions, branch_ids = np.zeros((3, len(requests), width), np.int32)
    targets = np.full_like(inputs, -1)  # Not scored.
    for row, (prompt, branches) in enumerate(requests):
        shared = start = len(prompt) - 1
        inputs[row, :shared], positions[row, :shared] = prompt[:-1], np.arange(shared)
        for branch, tokens in enumerate(branches.values(), 1):
            place = row, slice(start, start + len(tokens))
            inputs[place], targets[place] = np.append(prompt[-1], tokens)[:-1], tokens
            positions[place], branch_ids[place] = shared + np.arange(len(tokens)), branch
            start += len(tokens)
    batch = {
        "decoder_input_tokens": inputs,
        "decoder_target_tokens": targets,
        "decoder_loss_weights": (branch_ids > 0).astype(np.int32),
        "decoder_positions": positions,
    }
    if has_branches:
        batch["decoder_branch_ids"] = branch_ids
    return batch


def _add(fields: Row, output: Outputs, part: slice) -> None:
    fields["scored_tokens"] += part.stop - part.start
    if "tokens" not in output:  # A model of the user's own scores whole rows.
        fields["score"] += float(output["score"])
        return
    log_probabilities, is_greedy = output["tokens"]
    fields["score"] += float(log_probabilities[part].sum(dtype=np.float64))
    fields["is_greedy"] = fields.get("is_greedy", True) and bool(is_greedy[part].all())
