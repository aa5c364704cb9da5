"""What the processes of the cluster tests run: the same global batches on any layout."""

import itertools
import os
import pathlib
import threading

import clu.metrics
import flax.struct
import jax
import numpy as np

import t5x_metrics as tm
from tests import toy


@flax.struct.dataclass
class Median(clu.metrics.CollectingMetric.from_outputs(["x"])):
    def compute(self):
        return np.median(super().compute()["x"])


class Model(toy.Regression):
    def loss_fn(self, params, batch, dropout_rng, state):
        loss, (metrics, state) = super().loss_fn(params, batch, dropout_rng, state)
        if dropout_rng is None:
            metrics["median"] = Median.from_model_output(x=batch["x"][:, 0])
            metrics["scaled"] = tm.Sum.from_model_output(batch["x"][:, 0] * batch["scale"])
        return loss, (metrics, state)


def model():
    return Model(dropout=0.25)


def train_batches(partitioner):
    index, count = partitioner.data_shard
    return toy.RandomBatches(slice(8 * index // count, 8 * (index + 1) // count))


def hang():
    threading.Event().wait()


def batches_that_hang(partitioner):
    """In process 1, after twenty."""
    for count, batch in enumerate(train_batches(partitioner)):
        if count == 20 and jax.process_index() == 1:
            hang()
        yield batch


def shards(partitioner, *rows_by_shard, batch_size=2):
    index, count = partitioner.data_shard
    for shard in [index] if count == 2 else [0, 1]:
        own = rows_by_shard[shard]
        for start in range(0, len(own), batch_size):
            x = np.repeat(np.float32(own[start : start + batch_size])[:, None], 4, axis=1)
            # A scalar that differs between the processes in their first batch alone.
            yield {"x": x, "scale": np.float32(shard if start == 0 else 0)}


def one_empty(partitioner):
    return shards(partitioner, [1, 2, 6], [])


def uneven(partitioner):
    return shards(partitioner, [1, 2, 3, 12, 13], [4, 5, 6, 7, 8, 9, 10, 11])


def long(partitioner, endless_marker=None):
    """Given a marker, it makes that file and never ends, so that only a signal stops it."""
    batches = list(shards(partitioner, range(20), range(20)))
    yield from batches
    if endless_marker is not None:  # Not sooner: a run looks at the first batch before it trains.
        pathlib.Path(endless_marker).touch()
        yield from itertools.cycle(batches)


class StopAt(tm.BaseAction):
    def __init__(self, step):
        self._step = step

    def run(self, train_state, metrics_by_task):
        assert jax.process_index() == 0
        return train_state.step == self._step


def losses_of_each_worker(folder):
    """Uses `LossSaver` as a hand-written loop would, and then gives the run no hooks."""
    index = jax.process_index()
    saver = tm.LossSaver(tm.JsonlWriter(folder))
    saver.add([1.0, 2.0 + 1e-12][index], step=1)
    saver.accumulate([1.0, 2.0 + 1e-12][index])
    saver.accumulate([None, 6.0][index])
    saver.writer.write_scalars(1, {f"from_process_{index}": 1})
    os.makedirs(folder, exist_ok=True)
    pathlib.Path(folder, f"total{index}").write_text(repr(saver.total_loss))
    return {}
