"""Looks tasks up, and checks them against the settings, with errors that list the choices."""

import copy
import difflib
from collections.abc import Mapping
from typing import TypeAlias

import seqio
import tensorflow as tf

from t5x_metrics._src.data import source
from t5x_metrics._src.interop.seqio.decoder_converter import DecoderConverter
from t5x_metrics._src.interop.seqio.vocabulary import check_vocabulary, from_seqio
from t5x_metrics._src.models.protocol import Abilities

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
        check_vocabulary(subtask, model)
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
    sequence_length: source.Lengths | None = None,
) -> tf.data.Dataset:
    """The task trims its targets after all its preprocessors, and so takes their EOS too."""
    others = {name: size for name, size in (sequence_length or {}).items() if name != "targets"}
    return seqio.preprocessors.append_eos_after_trim(dataset, output_features, others)


def converter_for(task: TaskOrMixture, model: Abilities, *, pack: bool) -> seqio.FeatureConverter:
    if model.feature_converter or not model.is_decoder_only:
        return (model.feature_converter or seqio.EncDecFeatureConverter)(pack=pack)
    features = task.output_features
    vocabulary = (
        model.output_vocabulary or features.get("targets", features.get("inputs")).vocabulary
    )
    return DecoderConverter(from_seqio(vocabulary), model, pack=pack)


def is_plain_encoder_decoder(model: Abilities) -> bool:
    if model.feature_converter is None:
        return not model.is_decoder_only
    return model.feature_converter is seqio.EncDecFeatureConverter


def takes_any_layout(model: Abilities) -> bool:
    """Whether evaluation may trim and pack its rows. Learnt positions, for one, rule that out."""
    return is_plain_encoder_decoder(model) and model.takes_any_layout


def length_features(task: TaskOrMixture, model: Abilities) -> set[str]:
    """The features that need a length. A decoder-only model's tasks may have no inputs."""
    converter = converter_for(task, model, pack=False)
    optional = {"inputs"} if isinstance(converter, seqio.DecoderFeatureConverter) else set()
    return {*converter.TASK_FEATURES, *optional} & set(task.output_features)


def check_lengths(
    lengths: object, task: TaskOrMixture, model: Abilities, *, complete: bool
) -> None:
    source.check_lengths(lengths, length_features(task, model), complete=complete)
