"""Carries each example's task through mixing and packing, as one id for each target token."""

import copy
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import seqio
import tensorflow as tf

_IDS = seqio.FeatureConverter.FeatureSpec(dtype=tf.int32)


def with_task_ids(mixture: seqio.Mixture, names: Sequence[str]) -> seqio.Mixture:
    """Returns a mixture, with the same rates and sampling, whose examples have `task_ids`."""
    if unnamed := [task.name for task in mixture.tasks if task.name not in names]:
        raise ValueError(f"The model's `task_names` lack {unnamed}, which {mixture.name!r} has.")

    def get_task_dataset(task: seqio.Task, *args: Any, **kwargs: Any) -> tf.data.Dataset:
        dataset = mixture.get_task_dataset(task, *args, **kwargs)
        return dataset.map(functools.partial(_tag, number=names.index(task.name) + 1))

    tagged = copy.copy(mixture)
    tagged.get_task_dataset = get_task_dataset
    return tagged


def _tag(example: Mapping[str, tf.Tensor], number: int) -> dict[str, tf.Tensor]:
    # From 1, and zero where the targets are: packing takes zeros for padding.
    return {**example, "task_ids": number * tf.cast(example["targets"] != 0, tf.int32)}


class TaskIdConverter(seqio.EncDecFeatureConverter):
    """Adds `decoder_task_ids`: an index into the task names, or -1 on padding."""

    TASK_FEATURES = seqio.EncDecFeatureConverter.TASK_FEATURES | {"task_ids": _IDS}
    MODEL_FEATURES = seqio.EncDecFeatureConverter.MODEL_FEATURES | {"decoder_task_ids": _IDS}

    def __call__(self, ds: tf.data.Dataset, task_feature_lengths: Mapping[str, int]) -> Any:
        lengths = {**task_feature_lengths, "task_ids": task_feature_lengths["targets"]}
        return super().__call__(ds, lengths)

    def _convert_example(self, features: Mapping[str, tf.Tensor]) -> Mapping[str, tf.Tensor]:
        return {**super()._convert_example(features), "decoder_task_ids": features["task_ids"] - 1}

    def get_model_feature_lengths(self, task_feature_lengths: Mapping[str, int]) -> dict[str, int]:
        lengths = super().get_model_feature_lengths(task_feature_lengths)
        return {**lengths, "decoder_task_ids": task_feature_lengths["targets"]}
