"""Runs the passes that some metrics need, and gives the model's part of each example's row."""

import array
import contextlib
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from t5x_metrics._src.base.trees import Batch
from t5x_metrics._src.data.encoders import Chat, with_start
from t5x_metrics._src.data.layouts import EncoderDecoder
from t5x_metrics._src.data.source import FEATURES, Example
from t5x_metrics._src.evaluation.examples import PairFeatures, PromptFeatures, TextExamples
from t5x_metrics._src.evaluation.journal import Resume
from t5x_metrics._src.evaluation.limits import require_memory
from t5x_metrics._src.evaluation.model_pass import Outputs, Passes, shared_passes
from t5x_metrics._src.evaluation.predictions import (
    IS_CUT,
    Endings,
    Predictions,
    Rooms,
    not_a_number,
)
from t5x_metrics._src.evaluation.rows import Row, decode_prediction
from t5x_metrics._src.evaluation.settings import Widths
from t5x_metrics._src.evaluation.stream import Stream
from t5x_metrics._src.scoring.text_metric import references
from t5x_metrics._src.step.state import TrainState

_MOST_IN_BRANCHES = 256  # Tokens. With more, attention costs more than a shared prompt saves.
_OF_ONE_ROW = {"prediction", "aux", "score"}  # What a model's own methods give.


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


class Answers:
    """With choices, the prediction is the likeliest of them, and nothing is decoded.

    Args:
      task: the examples, the model and the settings.
      needs: of "prediction", "aux", "score", "is_greedy" and "choice_scores".
      likely_room: the tokens that a prediction will probably do with, for all or by example.
      passes: lets several tasks share their compiled programs.
    """

    def __init__(
        self,
        task: TextExamples,
        needs: Collection[str],
        likely_room: int | np.ndarray,
        passes: Passes | None = None,
    ) -> None:
        self._task = task
        model, settings, wanted = task.model, task.settings, set(needs)
        passes = passes or shared_passes(model, settings.placement)
        likely = np.broadcast_to(likely_room, len(task))
        decode_length = settings.chosen_decode_limit or int(likely.max())
        has_choices = task.tokenized.has_choices
        if "choice_scores" in wanted and not has_choices:
            raise ValueError("The metrics rank choices, and there are none. Set CHOICES.")
        if has_choices:
            _require_distinct_choices(task)
        by_token = has_choices or "is_greedy" in wanted
        by_token = by_token or (model.is_decoder_only and "score" in wanted)
        by_row = set() if has_choices else wanted & _OF_ONE_ROW
        if by_token:
            by_row.discard("score")

        self._streams: dict[str, Predictions | Stream] = {}
        if by_row:
            features: PairFeatures | PromptFeatures
            if model.is_decoder_only:
                task.require_stop_after_separator()
                features = PromptFeatures(task, decode_length)
            else:
                features = PairFeatures(task, None if "score" in by_row else decode_length)
            inputs, targets = features.lengths.T
            sizes = (
                {"inputs": inputs, "targets": targets} if "score" in by_row else {"inputs": inputs}
            )
            require_memory(sizes, model, settings, task.name_of)
            self._streams[""] = Predictions(
                passes,
                by_row,
                features,
                settings,
                Rooms.plan(model, settings, likely),
                self._endings(),
                task.name_of,
                trim=model.takes_any_layout,
            )
        if by_token:
            self._likelihoods = likelihoods = Likelihoods(task)
            inputs, targets = likelihoods.lengths.T
            require_memory(
                {"targets": targets, "inputs": inputs},
                model,
                settings,
                lambda row: task.name_of(likelihoods.example_of(row)),
            )
            output = "tokens" if model.score_tokens or "is_greedy" in wanted else "score"
            scoring = passes(frozenset([output]), decode_length=0)
            self._streams["-scores"] = Stream(
                scoring, likelihoods, settings, trim=model.takes_any_layout
            )
        digests = [each.digest for each in self._streams.values()]
        self.digest = f"{digests} {decode_length if by_row else None}"

    def first_batch(self) -> Batch:
        return next(iter(self._streams.values())).first_batch()

    @contextlib.contextmanager
    def run(
        self, state: TrainState, on_batch: Callable[[], None], resume: Resume | None, name: str
    ) -> Iterator[Iterator[Row] | None]:
        """Yields the examples' text fields with the model's on process 0, and else `None`."""
        with contextlib.ExitStack() as stack:
            journals = {}
            for suffix, stream in self._streams.items():
                journal = stack.enter_context(stream.run(state, on_batch, resume, name + suffix))
                if journal is not None:
                    journals[suffix] = journal
            yield self._rows(journals) if journals else None

    def _stop_of(self, row: Row) -> tuple[str, ...]:
        """A stop text that the user did not choose never cuts what its row's target has."""
        task = self._task
        if task.model.stop or not task.settings.stop:
            return task.model.stop
        targets = references(row) if row.get("target") is not None else ()
        return tuple(end for end in task.settings.stop if not any(end in each for each in targets))

    def _endings(self) -> Endings:
        task, encoder = self._task, self._task.encoder
        default = () if task.model.stop else task.settings.stop
        is_of_all = default and all(self._stop_of(row) == default for row in task.text_fields())
        return Endings(
            encoder.vocabulary,
            lambda: map(self._stop_of, task.text_fields()),
            default if is_of_all else (),
            encoder.decode,
            encoder.end_id if isinstance(encoder, Chat) else None,
        )

    def _rows(self, journals: Mapping[str, Iterable[Outputs]]) -> Iterator[Row]:
        by_row = iter(journals[""]) if "" in journals else None
        scores = journals.get("-scores")
        by_token = None if scores is None else self._likelihoods.by_example(scores)
        for number, row in enumerate(self._task.text_fields()):
            if by_row is not None:
                self._add_outputs(row, number, next(by_row))
            if by_token is not None:
                choices = next(by_token)
                if np.isnan([choice["score"] for choice in choices]).any():
                    raise not_a_number(self._task.name_of(number))
                _add_scores(row, choices)
            yield row

    def _add_outputs(self, row: Row, number: int, outputs: Outputs) -> None:
        task = self._task
        if "prediction" in outputs:
            stop = self._stop_of(row)
            text = decode_prediction(task.encoder, outputs["prediction"], stop)
            if isinstance(text, str):
                text = task.encoder.answer(row["input"]["inputs_pretokenized"], text)
            # seqio's `output` is the text before a task's postprocessor.
            row["output"] = row["prediction"] = text
            row[IS_CUT] = outputs[IS_CUT]
        if "score" in outputs:
            row["score"], row["scored_tokens"] = outputs["score"], len(task[number].targets)
        if "aux" in outputs:
            row["aux"] = outputs["aux"]


def _require_distinct_choices(task: TextExamples) -> None:
    """Two wrong choices may be alike, since it does not matter which of them is preferred."""
    for number, row in enumerate(task.text_fields()):
        texts = row["choices"]
        right = None if row.get("right_choice") is None else texts[row["right_choice"]]
        by_tokens: dict[bytes, str] = {}
        for text, tokens in zip(texts, task.tokenized.choices(number), strict=True):
            other = by_tokens.setdefault(np.asarray(tokens).tobytes(), text)
            if other != text and right in (None, text, other):
                raise ValueError(
                    f"{task.name_of(number)}: the choices {other!r} and {text!r} have the same "
                    "tokens, so the model cannot tell them apart. Use a model whose vocabulary has "
                    "their characters, or other CHOICES, such as letters that stand for them."
                )


def _add_scores(row: Row, choices: list[Row]) -> None:
    if "choices" not in row:
        row.update(choices[0])
        return
    row["choice_scores"] = [choice["score"] for choice in choices]
    best = max(row["choice_scores"])
    scored = zip(row["choices"], row["choice_scores"], strict=True)
    likeliest = {text for text, score in scored if score == best}
    # In a tie the model has chosen none.
    row["output"] = row["prediction"] = likeliest.pop() if len(likeliest) == 1 else ""
    if row.get("right_choice") is not None:
        row.update(choices[row["right_choice"]])
