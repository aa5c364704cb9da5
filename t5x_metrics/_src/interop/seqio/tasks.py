"""Finds a seqio task, checks it against the model, and reads a split of it in order."""

import copy
import difflib
import hashlib
import inspect
import logging
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import seqio
import tensorflow as tf

from t5x_metrics._src.data.files.vocabulary_check import MANY_ROWS, require_scorable
from t5x_metrics._src.data.source import Lengths, report_truncation
from t5x_metrics._src.data.vocabulary import lost_characters
from t5x_metrics._src.evaluation.settings import Settings
from t5x_metrics._src.interop.seqio.converters import hides_ids
from t5x_metrics._src.interop.seqio.file_tasks import TokenizedTask
from t5x_metrics._src.interop.seqio.vocabulary import check_vocabulary
from t5x_metrics._src.models.protocol import Abilities

_logger = logging.getLogger(__name__)
_SEED = 42  # `seqio.Evaluator`'s, so that both kinds of evaluation see the same examples.
_MOST_COUNTED = 200_000  # Examples. A cap is there to spare reading a huge split.
TaskOrMixture: TypeAlias = seqio.Task | seqio.Mixture


def find(task: str | TaskOrMixture) -> TaskOrMixture:
    if not isinstance(task, str):
        return task
    names = sorted([*seqio.TaskRegistry.names(), *seqio.MixtureRegistry.names()])
    if task not in names:
        nearest = difflib.get_close_matches(task, names, n=5, cutoff=0)
        raise ValueError(
            f"No seqio task or mixture {task!r} is registered. Set MIXTURE_OR_TASK_MODULE to the "
            f"module that registers it. The nearest names are: {', '.join(nearest) or 'none'}."
        )
    return seqio.get_mixture_or_task(task)


def subtasks(task: TaskOrMixture, split: str, model: Abilities) -> list[seqio.Task]:
    """Returns the tasks that have `split`, once their vocabularies are known to fit the model."""
    found = [subtask for subtask in seqio.get_subtasks(task) if split in subtask.splits]
    if not found:
        raise ValueError(f"{task.name!r} has no split {split!r}, only {sorted(task.splits)}.")
    for subtask in found:
        check_vocabulary(subtask, model, hides_ids=hides_ids(model))
    return list(map(without_eos_after_a_cut, found))


def without_eos_after_a_cut(task: seqio.Task) -> seqio.Task:
    """seqio's usual last preprocessor would teach the model to stop where a target is cut."""
    usual = seqio.preprocessors.append_eos_after_trim
    if usual not in task.preprocessors:
        return task
    changed = copy.copy(task)  # `Task.replace` would lose a subclass.
    changed.preprocessors = tuple(_append_eos if p is usual else p for p in task.preprocessors)
    return changed


def _append_eos(
    dataset: tf.data.Dataset,
    output_features: Mapping[str, seqio.Feature],
    sequence_length: Lengths | None = None,
) -> tf.data.Dataset:
    """The task trims its targets after all its preprocessors, and so takes their EOS too."""
    others = {name: size for name, size in (sequence_length or {}).items() if name != "targets"}
    return seqio.preprocessors.append_eos_after_trim(dataset, output_features, others)


class Split(NamedTuple):
    """Reads a split as evaluation and inference do."""

    name: str
    use_cached: bool

    def read(self, task: seqio.Task, settings: Settings) -> tf.data.Dataset:
        if isinstance(task, TokenizedTask) and settings.lengths:
            task.require_room(self.name, settings.lengths)
            report_truncation(task.length_counts(self.name), settings.lengths, self.name, task.name)
        return self._whole(task, settings).take(settings.max_examples or -1)

    def available(self, task: seqio.Task, settings: Settings, evaluated: int) -> int | None:
        """How many examples there are before the cap, unless they are too many to count.

        The source's size does not tell, since preprocessors may add examples or drop them.
        """
        if evaluated != settings.max_examples:
            return evaluated
        if isinstance(task, TokenizedTask):
            return task.num_input_examples(self.name)
        examples = self._whole(task, settings)
        if examples.cardinality() == tf.data.INFINITE_CARDINALITY:
            return None
        count = int(examples.take(_MOST_COUNTED + 1).reduce(0, lambda count, _: count + 1))
        return count if count <= _MOST_COUNTED else None

    def _whole(self, task: seqio.Task, settings: Settings) -> tf.data.Dataset:
        lengths = {k: n for k, n in settings.lengths.items() if k in task.output_features}
        if not lengths and any(map(_needs_lengths, task.preprocessors)):
            raise ValueError(
                f"The preprocessors of {task.name!r} need TASK_FEATURE_LENGTHS. Set it."
            )
        return task.get_dataset(
            lengths or None, self.name, self.use_cached, shuffle=False, seed=_SEED
        )

    def measure(
        self, task: str, examples: tf.data.Dataset, features: Collection[str]
    ) -> dict[str, np.ndarray]:
        """Returns every example's length, by feature."""
        sizes = examples.map(lambda example: {k: tf.shape(example[k])[0] for k in features})
        chunks = list(sizes.batch(65536).as_numpy_iterator())
        if not chunks:
            raise ValueError(f"The split {self.name!r} of {task!r} has no examples.")
        return {k: np.concatenate([chunk[k] for chunk in chunks]) for k in features}

    def namer(self, task: str) -> Callable[[int], str]:
        return lambda number: f"Example {number + 1} of the split {self.name!r} of {task!r}"

    def require_scorable(self, task: seqio.Task, examples: tf.data.Dataset) -> None:
        """Refuses the likelihood of unknown tokens in place of a target's text."""
        vocabulary, name_of = task.output_features["targets"].vocabulary, self.namer(task.name)
        texts = enumerate(_target_texts(examples))
        require_scorable(
            vocabulary, ((name_of(number), text, vocabulary.encode(text)) for number, text in texts)
        )

    def warn_of_unwritable_targets(self, task: seqio.Task, examples: tf.data.Dataset) -> None:
        """A task of texts has said so as it read them."""
        if isinstance(task, TokenizedTask):
            return
        vocabulary = task.output_features["targets"].vocabulary
        lost, count = {}, 0
        for count, text in enumerate(_target_texts(examples), 1):
            characters = lost_characters(vocabulary, text, vocabulary.encode(text))
            if characters is not None:
                lost[count - 1] = characters
        if lost:
            _logger.log(
                logging.WARNING if len(lost) > MANY_ROWS * count else logging.INFO,
                "%s is the first of %d whose target no model could write, since the vocabulary "
                "lacks or changes some of it: %r.",
                self.namer(task.name)(min(lost)),
                len(lost),
                "".join(dict.fromkeys("".join(lost.values())))[:12],
            )


def _target_texts(examples: tf.data.Dataset) -> Iterator[str]:
    """None, if the task does not keep them."""
    if examples.element_spec.get("targets_pretokenized") == tf.TensorSpec([], tf.string):
        chunks = examples.map(lambda example: example["targets_pretokenized"]).batch(1024)
        for chunk in chunks.as_numpy_iterator():
            yield from (text.decode(errors="replace") for text in chunk)


def digest_of(dataset: tf.data.Dataset) -> str:
    """Of its elements, in their order."""

    def fingerprint(*element: Any) -> tf.Tensor:
        tensors = tf.nest.flatten(element, expand_composites=True)
        return tf.fingerprint(tf.stack(list(map(tf.io.serialize_tensor, tensors)))[None])

    digest = hashlib.sha256()
    for chunk in dataset.map(fingerprint).batch(65536).as_numpy_iterator():
        digest.update(chunk.tobytes())
    return digest.hexdigest()


def longest(measured: Iterable[Mapping[str, np.ndarray]]) -> dict[str, int]:
    found: dict[str, int] = {}
    for sizes in measured:
        found = {k: max(found.get(k, 1), int(n.max())) for k, n in sizes.items()}
    return found


def _needs_lengths(preprocessor: Callable[..., tf.data.Dataset]) -> bool:
    parameter = inspect.signature(preprocessor).parameters.get("sequence_length")
    return parameter is not None and parameter.default is parameter.empty
