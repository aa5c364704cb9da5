"""Runs the passes that some metrics need, and gives the model's part of each example's row."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator

import numpy as np

from t5x_metrics._src.base.trees import Batch
from t5x_metrics._src.evaluation.examples import TextExamples
from t5x_metrics._src.evaluation.features import PairFeatures, PromptFeatures
from t5x_metrics._src.evaluation.journal import Journal, Resume
from t5x_metrics._src.evaluation.likelihoods import Likelihoods
from t5x_metrics._src.evaluation.limits import require_memory
from t5x_metrics._src.evaluation.model_pass import Outputs, Passes, shared_passes
from t5x_metrics._src.evaluation.rows import Row, decode_prediction
from t5x_metrics._src.evaluation.stream import Stream
from t5x_metrics._src.step.state import TrainState

_OF_ONE_ROW = {"prediction", "aux", "score"}  # What a model's own methods give.


class Answers:
    """With choices, the prediction is the likeliest of them, and nothing is decoded.

    Args:
      task: the examples, the model and the settings.
      needs: of "prediction", "aux", "score", "is_greedy" and "choice_scores".
      decode_length: the most tokens in a prediction.
      passes: lets several tasks share their compiled programs.
    """

    def __init__(
        self,
        task: TextExamples,
        needs: Collection[str],
        decode_length: int,
        passes: Passes | None = None,
    ) -> None:
        self._task = task
        model, settings, wanted = task.model, task.settings, set(needs)
        passes = passes or shared_passes(model, settings.placement)
        stream = functools.partial(
            Stream,
            batch_size=settings.batch_size,
            trim=model.takes_any_layout,
            round_widths=settings.round_widths,
        )
        has_choices = task.tokenized.has_choices
        if "choice_scores" in wanted and not has_choices:
            raise ValueError("The metrics rank choices, and there are none. Set CHOICES.")
        by_token = has_choices or "is_greedy" in wanted
        by_token = by_token or (model.is_decoder_only and "score" in wanted)
        by_row = set() if has_choices else wanted & _OF_ONE_ROW
        if by_token:
            by_row.discard("score")

        self._streams: dict[str, Stream] = {}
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
            self._streams[""] = stream(
                passes(frozenset(by_row), decode_length=decode_length), features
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
            self._streams["-scores"] = stream(
                passes(frozenset([output]), decode_length=0), likelihoods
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

    def _rows(self, journals: dict[str, Journal]) -> Iterator[Row]:
        by_row = iter(journals[""]) if "" in journals else None
        scores = journals.get("-scores")
        by_token = None if scores is None else self._likelihoods.by_example(scores)
        for number, row in enumerate(self._task.text_fields()):
            if by_row is not None:
                self._add_outputs(row, number, next(by_row))
            if by_token is not None:
                _add_scores(row, next(by_token))
            yield row

    def _add_outputs(self, row: Row, number: int, outputs: Outputs) -> None:
        task = self._task
        if "prediction" in outputs:
            text = decode_prediction(task.encoder.vocabulary, outputs["prediction"], task.stop)
            if isinstance(text, str):
                text = task.encoder.answer(row["input"]["inputs_pretokenized"], text)
            # seqio's `output` is the text before a task's postprocessor.
            row["output"] = row["prediction"] = text
        if "score" in outputs:
            row["score"], row["scored_tokens"] = outputs["score"], len(task[number].targets)
        if "aux" in outputs:
            row["aux"] = outputs["aux"]


def _add_scores(row: Row, choices: list[Row]) -> None:
    if "choices" not in row:
        row.update(choices[0])
        return
    row["choice_scores"] = [choice["score"] for choice in choices]
    row["output"] = row["prediction"] = row["choices"][np.argmax(row["choice_scores"])]
    if row.get("right_choice") is not None:
        row.update(choices[row["right_choice"]])
