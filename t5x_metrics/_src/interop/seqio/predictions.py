"""Inference on a seqio task, which need have no targets."""

import json
from collections.abc import Iterator

import seqio
import tensorflow as tf

from t5x_metrics._src.evaluation.limits import require_memory
from t5x_metrics._src.evaluation.predictor import Predictor
from t5x_metrics._src.evaluation.rows import Row
from t5x_metrics._src.evaluation.settings import Settings
from t5x_metrics._src.interop.seqio import registry
from t5x_metrics._src.interop.seqio.features import ConvertedFeatures
from t5x_metrics._src.interop.seqio.json_encoder import StrictEncoder
from t5x_metrics._src.interop.seqio.splits import Split, longest
from t5x_metrics._src.models.abilities import Abilities


def task_predictor(
    task: seqio.Task, split: Split, model: Abilities, settings: Settings
) -> Predictor:
    if "inputs" not in task.output_features:
        raise ValueError(f"{task.name!r} has no feature `inputs` to predict from. Add one.")
    lengths = dict(settings.lengths)
    if "targets" not in task.output_features:  # That length then only limits the predictions.
        lengths.pop("targets", None)
    registry.check_lengths(lengths, task, model, complete=False)
    examples = split.read(task, settings)
    sizes = split.measure(task.name, examples, ["inputs"])
    require_memory(sizes, model, settings, split.namer(task.name))
    limits = settings.limits(longest([sizes]))
    limits["targets"] = settings.decode_length(limits["inputs"])
    # Any targets are hidden from the model.
    blank = examples.map(lambda example: example | {"targets": tf.zeros(0, tf.int32)})
    rows = registry.converter_class(model)(pack=False)(blank, limits)
    feature = task.output_features.get("targets", task.output_features["inputs"])
    return Predictor(
        task.name,
        ConvertedFeatures(rows, limits),
        lambda: _shown_inputs(examples),
        model.output_vocabulary or feature.vocabulary,
        model,
        settings,
        trim=registry.takes_any_layout(model),
    )


def _shown_inputs(examples: tf.data.Dataset) -> Iterator[Row]:
    """Tokens say nothing that their text does not. Ids and the like are passed through."""
    names = examples.element_spec
    kept = [k for k in names if f"{k}_pretokenized" not in names and not k.startswith("targets")]
    for example in examples.map(lambda each: {k: each[k] for k in kept}).as_numpy_iterator():
        yield json.loads(json.dumps(example, cls=StrictEncoder))
