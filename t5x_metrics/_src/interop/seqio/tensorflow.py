"""TensorFlow only reads data here: on the CPU, and through an iterator that can be saved."""

import hashlib
import logging
import pathlib
import re
import tempfile
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Self

import tensorflow as tf

from t5x_metrics._src.data.vocabulary import Vocabulary

_logger = logging.getLogger(__name__)
# Operations with state that a saved iterator leaves out.
_HIDDEN_STATE = re.compile(
    r".*PyFunc.*|GeneratorDataset|.*Variable.*|Random(?!Dataset|Index).*|TruncatedNormal|Multinomial"
)


def iterate(dataset: tf.data.Dataset, settings: Any) -> "Batches":
    """Returns an iterator that has `get_state` and `set_state` if its position can be saved.

    A position restores only under the same `settings`. tf.data itself would accept any.
    """
    options = tf.data.Options()
    # The tokeniser counts as stateful, though it only holds its model.
    options.experimental_external_state_policy = tf.data.experimental.ExternalStatePolicy.IGNORE
    options.deterministic = True
    dataset = dataset.with_options(options)
    if reason := _why_unsaveable(dataset):
        _logger.info(
            "This task's position cannot be saved (%s), so a resumed run will read its data "
            "again from the start.",
            reason,
        )
        return Batches(dataset)
    return ResumableBatches(dataset, hashlib.sha256(repr(settings).encode()).hexdigest())


class Batches:
    """Training batches also have what the loop's `Endless` describes, and what a run records."""

    examples_per_epoch: int | None
    for_epochs: Callable[[int], Iterator[dict[str, Any]]]
    macros: Mapping[str, object]
    vocabulary: Vocabulary | None

    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._iterator = iter(dataset)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, Any]:
        return tf.nest.map_structure(lambda tensor: tensor.numpy(), next(self._iterator))


class ResumableBatches(Batches):
    def __init__(self, dataset: tf.data.Dataset, fingerprint: str) -> None:
        super().__init__(dataset)
        self._fingerprint = fingerprint

    def get_state(self) -> dict[str, Any] | None:
        with tempfile.TemporaryDirectory() as folder:
            try:
                tf.train.Checkpoint(iterator=self._iterator).write(f"{folder}/data")
            except tf.errors.UnimplementedError:  # Some kind of dataset in it cannot be saved.
                return None
            files = {path.name: path.read_bytes() for path in pathlib.Path(folder).iterdir()}
        return {"fingerprint": self._fingerprint, "files": files}

    def set_state(self, state: Mapping[str, Any] | None) -> None:
        if state is None:
            raise ValueError("tf.data could not save this task's position.")
        if state["fingerprint"] != self._fingerprint:
            raise ValueError("the data, or its batch size, lengths, packing or seed, has changed.")
        with tempfile.TemporaryDirectory() as folder:
            for name, content in state["files"].items():
                pathlib.Path(folder, pathlib.Path(name).name).write_bytes(content)
            tf.train.Checkpoint(iterator=self._iterator).read(f"{folder}/data").assert_consumed()


def _why_unsaveable(dataset: tf.data.Dataset) -> str | None:
    try:
        serialized = tf.raw_ops.DatasetToGraphV2(
            input_dataset=tf.data.experimental.to_variant(dataset),
            external_state_policy=tf.data.experimental.ExternalStatePolicy.IGNORE.value,
        )
    except tf.errors.OpError as error:
        return "it runs Python code" if "Generator" in error.message else "tf.data cannot copy it"
    graph = tf.compat.v1.GraphDef.FromString(serialized.numpy())
    nodes = [*graph.node, *(node for f in graph.library.function for node in f.node_def)]
    hidden = sorted({node.op for node in nodes if _HIDDEN_STATE.fullmatch(node.op)})
    return f"it uses {hidden[0]}" if hidden else None
