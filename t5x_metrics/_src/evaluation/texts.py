"""Evaluation and inference on pairs of texts, such as a user's file."""

import functools
import itertools
from collections.abc import Callable, Iterator

import numpy as np
from etils import epath

from t5x_metrics._src.base.json_lines import read_rows
from t5x_metrics._src.data.batches import batches_in_order
from t5x_metrics._src.data.files.splits import VALIDATION
from t5x_metrics._src.data.files.tables import Place
from t5x_metrics._src.data.packing import EncoderDecoder
from t5x_metrics._src.data.source import FEATURES, check_lengths, count_lengths, report_truncation
from t5x_metrics._src.data.tokenized import Tokenized
from t5x_metrics._src.data.vocabulary import Vocabulary
from t5x_metrics._src.evaluation.features import SourceFeatures
from t5x_metrics._src.evaluation.journal import Journal, Resume
from t5x_metrics._src.evaluation.limits import require_memory, warn_of_long_targets
from t5x_metrics._src.evaluation.model_pass import ModelPass
from t5x_metrics._src.evaluation.predictor import Predictor
from t5x_metrics._src.evaluation.rows import Row, decode_prediction, write_metrics, write_rows
from t5x_metrics._src.evaluation.settings import Settings, packed_lengths
from t5x_metrics._src.evaluation.stream import Stream
from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.models.abilities import Abilities
from t5x_metrics._src.runs.layout import INFERENCE_EVAL, SEQIO_METRICS, examples_file
from t5x_metrics._src.scoring.scorer import Scorer
from t5x_metrics._src.step.state import TrainState


class TextExamples:
    """The examples that are evaluated, with the vocabulary that made them.

    Attributes:
      lengths: `[examples, 2]`, before any cutting.
      sizes: the same by feature.
      limits: the width of a row, by feature.
    """

    def __init__(
        self,
        name: str,
        examples: Tokenized,
        vocabulary: Vocabulary,
        settings: Settings,
        name_of: Callable[[Place], str] = str,
    ) -> None:
        check_lengths(settings.lengths, FEATURES, complete=False)
        self.name, self.examples, self.vocabulary = name, examples, vocabulary
        self.lengths = np.concatenate(list(examples.lengths()))[: settings.max_examples]
        self.sizes = dict(zip(FEATURES, self.lengths.T, strict=True))
        self._name_of = name_of
        longest = self.lengths.max(axis=0).tolist()
        self.limits = settings.limits(dict(zip(FEATURES, longest, strict=True)))
        if settings.lengths:
            report_truncation(count_lengths([self.lengths]), settings.lengths, VALIDATION, name)

    def name_of(self, number: int) -> str:
        return self._name_of(self.examples.place(number))

    def texts(self) -> Iterator[tuple[str, str]]:
        return itertools.islice(self.examples.texts(), len(self.lengths))


class TextEvaluator:
    """An `Evaluator` that writes a row for each example, and then scores that file."""

    def __init__(
        self,
        task: TextExamples,
        scorer: Scorer,
        model: Abilities,
        settings: Settings,
        output_dir: epath.Path,
    ) -> None:
        scorer.check_targets(target for _, target in task.texts())
        require_memory(task.sizes, model, settings, task.name_of)
        self._task, self._scorer, self._output_dir = task, scorer, output_dir
        self.task_names = [task.name]

        needs = set(scorer.needs or {"prediction"})
        if model.predict_and_score_batch:  # It costs little then, and reports rank examples by it.
            needs.add("score")
        decode_length = settings.decode_length(task.limits["targets"])
        if "prediction" in needs:
            warn_of_long_targets(task.sizes["targets"], decode_length, task.name)
        self._stream = Stream(
            ModelPass(model, needs, settings.placement, decode_length),
            SourceFeatures(task.examples, task.lengths, task.limits),
            settings.batch_size,
            trim=model.takes_any_layout,
        )

        self.digests = {task.name: f"{self._stream.digest} {decode_length}"}

        lengths = task.limits
        if model.takes_any_layout:
            cut = {feature: np.minimum(n, lengths[feature]) for feature, n in task.sizes.items()}
            lengths = packed_lengths(cut, task.limits)
        batches = functools.partial(
            batches_in_order,
            task.examples,
            len(task.lengths),
            EncoderDecoder(lengths, model.takes_any_layout, task.examples.uses_id_0),
            settings.loss_batch_size(task.limits),
            shard=settings.placement.data_shard,
        )
        self.loss_batches = {task.name: batches}

    def __call__(
        self,
        train_state: TrainState,
        step: int,
        on_batch: Callable[[], None],
        resume: Resume | None = None,
    ) -> dict[str, Summary]:
        name = self._task.name
        path = examples_file(self._output_dir, name, step)
        with self._stream.run(train_state, on_batch, resume, path.stem) as outputs:
            if outputs is None:
                return {}
            write_rows(path, self._rows(outputs))
        summary = self._scorer.score(read_rows(path))
        log = self._output_dir / INFERENCE_EVAL / f"{name}{SEQIO_METRICS}"
        write_metrics(log, step, summary, self._scorer.grouping)
        return {name: summary}

    def _rows(self, journal: Journal) -> Iterator[Row]:
        task = self._task
        for number, (texts, outputs) in enumerate(zip(task.texts(), journal, strict=True)):
            input_text, target = texts
            tokens = EncoderDecoder(task.limits).cut(task.examples[number])
            example = {
                "inputs_pretokenized": input_text,
                "inputs": tokens.inputs,
                "targets_pretokenized": target,
                "targets": tokens.targets,
            }
            row: Row = {"input": example, "target": target}
            if "prediction" in outputs:
                # seqio's `output` is the text before a task's postprocessor, and files have none.
                prediction = decode_prediction(task.vocabulary, outputs["prediction"])
                row["output"] = row["prediction"] = prediction
            if "score" in outputs:
                row["score"] = outputs["score"]
            for name, value in outputs.get("aux", {}).items():
                row[f"aux_{name}"] = value
            yield row


def text_predictor(task: TextExamples, model: Abilities, settings: Settings) -> Predictor:
    require_memory({"inputs": task.sizes["inputs"]}, model, settings, task.name_of)
    inputs = task.limits["inputs"]
    limits = {"inputs": inputs, "targets": settings.decode_length(inputs)}
    return Predictor(
        task.name,
        SourceFeatures(task.examples, task.lengths, limits, hide_targets=True),
        lambda: ({"inputs_pretokenized": text} for text, _ in task.texts()),
        task.vocabulary,
        model,
        settings,
        trim=model.takes_any_layout,
    )
