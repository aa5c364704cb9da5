"""Inference on a seqio task, which need have no targets."""

import itertools
import json
from collections.abc import Iterable, Iterator

import numpy as np
import seqio
import tensorflow as tf

from t5x_metrics._src.evaluation.limits import require_memory
from t5x_metrics._src.evaluation.model_pass import Outputs, shared_passes
from t5x_metrics._src.evaluation.predictions import IS_CUT, Endings, Predictions, Rooms, room_for
from t5x_metrics._src.evaluation.rows import Row, decode_prediction
from t5x_metrics._src.evaluation.settings import Settings
from t5x_metrics._src.evaluation.texts import Predictor, prediction_needs
from t5x_metrics._src.interop.seqio import registry
from t5x_metrics._src.interop.seqio.features import ConvertedFeatures
from t5x_metrics._src.interop.seqio.json_encoder import StrictEncoder
from t5x_metrics._src.interop.seqio.splits import Split, longest
from t5x_metrics._src.models.protocol import Abilities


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
    likely = room_for(sizes["inputs"])
    converter = registry.converter_for(task, model, pack=False)
    rooms = rooms_for(converter, model, settings, likely)
    limits["targets"] = rooms.sizes[0]
    # Any targets are hidden from the model.
    blank = examples.map(lambda example: example | {"targets": tf.zeros(0, tf.int32)})
    rows = converter(blank, limits)
    feature = task.output_features.get("targets", task.output_features["inputs"])
    vocabulary = model.output_vocabulary or feature.vocabulary
    stream = Predictions(
        shared_passes(model, settings.placement),
        prediction_needs(model),
        ConvertedFeatures(rows, limits),
        settings,
        rooms,
        Endings(vocabulary, lambda: itertools.repeat(model.stop)),
        split.namer(task.name),
        trim=registry.takes_any_layout(model),
    )

    def to_rows(journal: Iterable[Outputs]) -> Iterator[Row]:
        for inputs, outputs in zip(_shown_inputs(examples), journal, strict=True):
            prediction = decode_prediction(vocabulary, outputs["prediction"], model.stop)
            row = {"inputs": inputs, "prediction": prediction, "aux": outputs.get("aux", {})}
            yield row | {IS_CUT: outputs[IS_CUT]}

    return Predictor(task.name, stream, to_rows)


def decodes_into_its_row(converter: seqio.FeatureConverter, model: Abilities) -> bool:
    """As T5X's decoders do. Their rows must have room for the longest prediction."""
    return "encoder_input_tokens" not in converter.MODEL_FEATURES and not model.is_decoder_only


def rooms_for(
    converter: seqio.FeatureConverter, model: Abilities, settings: Settings, likely: np.ndarray
) -> Rooms:
    if decodes_into_its_row(converter, model):
        return Rooms.at_once(settings.decode_limit, len(likely))
    return Rooms.plan(model, settings, likely)


def _shown_inputs(examples: tf.data.Dataset) -> Iterator[Row]:
    """Tokens say nothing that their text does not. Ids and the like are passed through."""
    names = examples.element_spec
    kept = [k for k in names if f"{k}_pretokenized" not in names and not k.startswith("targets")]
    for example in examples.map(lambda each: {k: each[k] for k in kept}).as_numpy_iterator():
        yield json.loads(json.dumps(example, cls=StrictEncoder))
