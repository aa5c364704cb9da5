"""A user's seqio module: a mixture of two tasks that a tiny T5 learns in seconds."""

import functools

import numpy as np
import seqio
import tensorflow as tf

VOCABULARY = seqio.ByteVocabulary()
WORDS = ["".join(np.random.default_rng(i).choice(list("abcd"), 1 + i % 4)) for i in range(50)]
SPLITS = {"train": WORDS[:43], "validation": WORDS[43:]}


def words(split, shuffle_files, seed=None):
    return tf.data.Dataset.from_tensor_slices(SPLITS[split])


def exact(targets, predictions):
    return {"exact": 100 * np.mean(np.array(targets) == np.array(predictions))}


def mean_score(targets, scores):
    return {"mean_score": np.mean(scores)}


def to_example(prefix, transform, word):
    return {"inputs": prefix + word, "targets": transform(word)}


def make_task(name, prefix, transform, source=words, **options):
    return seqio.Task(
        name,
        seqio.FunctionDataSource(source, list(SPLITS)),
        {"inputs": seqio.Feature(VOCABULARY), "targets": seqio.Feature(VOCABULARY)},
        [
            lambda dataset: dataset.map(functools.partial(to_example, prefix, transform)),
            seqio.preprocessors.tokenize,
            seqio.preprocessors.append_eos_after_trim,
        ],
        **{"metric_fns": [exact, mean_score], **options},
    )


if "tiny" not in seqio.MixtureRegistry.names():
    seqio.TaskRegistry.add_provider("copy", make_task("copy", "=", tf.identity))
    seqio.TaskRegistry.add_provider("upper", make_task("upper", "^", tf.strings.upper))
    seqio.MixtureRegistry.add("tiny", [("copy", 3), ("upper", 1)])
