"""Runs the passes that some metrics need, and gives the model's part of each example's row."""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping

import numpy as np

from t5x_metrics._src.base.trees import Batch
from t5x_metrics._src.data.encoders import Chat
from t5x_metrics._src.evaluation.examples import PairFeatures, PromptFeatures, TextExamples
from t5x_metrics._src.evaluation.journal import Resume
from t5x_metrics._src.evaluation.likelihoods import Likelihoods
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
from t5x_metrics._src.evaluation.stream import Stream
from t5x_metrics._src.scoring.text_metric import references
from t5x_metrics._src.step.state import TrainState

_OF_ONE_ROW = {"prediction", "aux", "score"}  # What a model's own methods give.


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
