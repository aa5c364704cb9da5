"""Objects to pickle, made from public names alone.

`python tests/pickles.py FILE`, with release 0.1 on the path, made tests/fixtures/pickles-0.1.pkl.
"""

import pathlib
import pickle
import sys

import clu.values
import jax
import jax.numpy as jnp
import numpy as np

import t5x_metrics as tm
from t5x_metrics import cli, models

LOGITS = [[0.0, 2.0, 1.0], [3.0, 0.0, 1.0], [0.5, 0.0, 1.0]]


def metrics(values, labels):
    """One of each class. Those that `with_k`, `by_group` and the like make did not pickle."""
    of_values = [tm.Average, tm.AveragePerStep, tm.Histogram, tm.LastValue, tm.LossTerm]
    of_values += [tm.Max, tm.Min, tm.Std, tm.Sum]
    of_logits = [tm.Accuracy, tm.ConfusionMatrix, tm.Perplexity, tm.TopKAccuracy]
    made = [cls.from_model_output(values) for cls in of_values]
    made += [cls.from_model_output(logits=LOGITS, labels=labels) for cls in of_logits]
    made += [
        tm.AuxLosses.from_model_output(tm.Named("balance", values[0])),
        tm.Step(2),
        tm.StepsPerTime.from_model_output(2),
        tm.Time(),
        tm.TimeRate.from_model_output(values[0]),
    ]
    return {type(metric).__name__: metric for metric in made}


def first_metrics():
    return metrics([1.0, 2.0, 6.0], [1, 0, 0])


def counts():
    return {"tokens": tm.Sum.from_model_output(2**30), **first_metrics()}


def model():
    config = models.T5Config(8, 4, 1, 4, 4, num_encoder_layers=1, num_decoder_layers=1)
    return models.T5Model(config, z_loss=0.25, label_smoothing=0.125, beam_size=2)


def plain_objects():
    """They hold no object of JAX's own, so they load under any version of it."""
    stopping = tm.EarlyStoppingAction(("dev", "loss"), "min", patience=2, atol=0.5)
    stopping.run(None, {"dev": {"loss": clu.values.Scalar(3.0)}})
    saver = tm.LossSaver(tm.JsonlWriter("logs"))
    saver.add(1.0, step=1)
    saver.accumulate(1.0)
    recent = tm.LogAggregator(keep_last=2)
    recent.add_list([{"loss": 9.0}, {"loss": 1.0}])
    state = tm.TrainState(np.int32(7), {"w": np.ones(2, np.float32)})
    histogram = first_metrics()["Histogram"].compute_value().value[""]
    summary = {"loss": clu.values.Scalar(0.5), "sizes": histogram}
    return {
        "metrics": jax.device_get(first_metrics()),
        "named": tm.Named("balance", 0.5),
        "result": tm.TrainResult(state, {"train": summary}, stopped_by="EarlyStoppingAction"),
        "hooks": {
            tm.ActionMode.TRAIN: [
                tm.NonFiniteGuard(3),
                tm.TerminateOnNanAction("train"),
                tm.ProfilerAction("profile", first_step=4, num_steps=2),
            ],
            tm.ActionMode.TRAIN_EVAL: [stopping],
        },
        "weight_metrics": tm.WeightMetricsComputer(),
        "saver": saver,
        "writers": [tm.TerminalWriter(brief=True), tm.TensorBoardWriter("logs")],
        "recent": recent,
        "data": cli.DataConfig(eval_file="dev.tsv", labels={0: "no"}, batch_size=4),
        "model": model(),
    }


def objects_with_jax():
    """They hold JAX's arrays and tree structures, whose pickles are JAX's own affair."""
    accumulator = tm.Accumulator.create(counts())
    for _ in range(3):
        accumulator = accumulator.add(counts())
    running = tm.Running(tm.Average)
    running.update([1.0, 2.0, 6.0])
    aggregator = tm.LogAggregator()
    aggregator.add({"loss": jnp.float32(1)})
    return {
        "jax_alone": (jnp.ones(2), jax.tree.structure({"a": 1}), jax.ShapeDtypeStruct((1,), "f4")),
        "device_metrics": first_metrics(),
        "accumulator": accumulator,
        "running": running,
        "aggregator": aggregator,
    }


if __name__ == "__main__":
    objects = plain_objects() | objects_with_jax()
    pickles = {name: pickle.dumps(value) for name, value in objects.items()}
    pathlib.Path(sys.argv[1]).write_bytes(pickle.dumps(pickles))
