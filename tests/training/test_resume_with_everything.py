"""A resume is exact with every feature that has state, or reads the step, switched on at once."""

import math
import signal

import clu.metrics
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import t5x_metrics as tm
from tests import logs, toy
from tests.training.test_resume import SignalAt

pytestmark = pytest.mark.slow
EXAMPLES, BATCH_SIZE, EPOCHS = 20, 8, 4  # Three steps an epoch, of which the last is short.
POINTS = np.random.default_rng(0).normal(size=(EXAMPLES, 2)).astype(np.float32)
COLLECTIONS = ("train", "training_eval/dev", "inference_eval/eval")


class Network(nnx.Module):
    def __init__(self, rngs):
        self.frozen = nnx.Linear(2, 4, rngs=rngs)
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.25, rngs=rngs)
        self.out = nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, points):
        return self.out(self.dropout(self.norm(self.frozen(points))))[:, 0]


@flax.struct.dataclass
class Median(clu.metrics.CollectingMetric.from_outputs(["values"])):
    def compute(self):
        return np.median(super().compute()["values"])


def loss_fn(network, batch, step, rngs, training):
    points = batch["points"] + batch["jitter"] * rngs.normal(batch["points"].shape)
    logits, labels = network(points), batch["labels"]
    losses = optax.sigmoid_binary_cross_entropy(logits, labels) * jnp.minimum(1, (step + 1) / 7)
    ranked = tm.BinaryClassification.with_bins(64).from_model_output(logits=logits, labels=labels)
    metrics = {
        "ranked": ranked,
        "smoothed": tm.MovingAverage.with_decay(0.8).from_model_output(losses),
        "uncertain": tm.with_error(tm.Average).from_model_output(losses),
    }
    if not training:
        metrics["median"] = Median.from_model_output(values=losses)
    return losses.sum(), metrics


def batch_of(points):
    return {"points": points, "labels": np.float32(points[:, 0] > 0), "jitter": 0.1}


class Loader:
    """Each reading has another order."""

    def __init__(self):
        self._rng = np.random.default_rng(0)

    def __len__(self):
        return math.ceil(EXAMPLES / BATCH_SIZE)

    def __iter__(self):
        shuffled = self._rng.permutation(POINTS)
        return map(batch_of, np.split(shuffled, range(BATCH_SIZE, EXAMPLES, BATCH_SIZE)))


class LogsBias(tm.BaseAction):
    def run(self, train_state, metrics_by_task, writer):
        bias = float(train_state.params["out"]["bias"][0])
        writer.write_scalars(int(train_state.step), {"bias": bias})
        return False


def adam_on_plateau(learning_rate):
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=1, accumulation_size=2)
    return optax.chain(optax.adam(learning_rate), plateau)


def averaged_bias(train_state):
    return {"bias": train_state.params["out"]["bias"][0]}


def train(folder, interrupt_at=None):
    trainer = tm.Trainer(
        tm.NnxModel(Network, loss_fn, loss_normalizer=lambda batch: len(batch["labels"])),
        optimizer=adam_on_plateau,
        learning_rate=0.05,
        warmup_steps=2,
        lr_schedule="cosine",
        weight_decay=0.1,
        max_grad_norm=1.0,
        num_microbatches=2,
        partitioner=toy.mesh(2),
        trainable="^(norm|out)/",
        ema_decay=0.9,
        gradient_noise=True,
    )
    # The loss is scaled up over the steps, so none after the first evaluation is the best.
    stop = tm.EarlyStoppingAction(("dev", "loss"), "min", patience=9, against="best")
    return tm.train(
        trainer,
        Loader(),
        epochs=EPOCHS,
        model_dir=folder,
        stats_period=4,
        eval_period=1,
        eval_batches={"dev": [batch_of(POINTS[:BATCH_SIZE])]},
        inference_eval=averaged_bias,
        keep_best=("dev", "loss"),
        actions={
            "TRAIN": [LogsBias(), tm.NonFiniteGuard()],
            "TRAIN_EVAL": [stop, SignalAt(interrupt_at, signal.SIGINT)],
        },
        writers=[tm.JsonlWriter],
    )


# Both steps are inside a window. Step 5 is inside an epoch and a plateau's sum, and 6 ends both.
def test_an_interrupted_run_equals_an_unbroken_one(tmp_path):
    unbroken, broken = tmp_path / "unbroken", tmp_path / "broken"
    expected = train(unbroken)
    for step in (5, 6):
        with pytest.raises(KeyboardInterrupt):
            train(broken, interrupt_at=step)
        assert logs.saved_steps(broken)[-1] == step
    result = train(broken)

    jax.tree.map(np.testing.assert_array_equal, result.train_state, expected.train_state)
    for collection in COLLECTIONS:
        ours, theirs = (logs.rows(folder, collection) for folder in (broken, unbroken))
        assert logs.without_timing(ours) == logs.without_timing(theirs)
    assert logs.saved_steps(broken)[0] == logs.saved_steps(unbroken)[0] == 1

    # Each feature did something.
    last = toy.plain(result.metrics["train"])
    assert (result.train_state.step, result.stopped_by) == (10, "EarlyStoppingAction")
    assert last["learning_rate/plateau_scale"] < 1
    assert last["total/epochs"] == pytest.approx(3 + BATCH_SIZE / EXAMPLES, abs=0.1)
    for tag in ("gradient_noise/variance", "smoothed", "uncertain/stderr", "ranked/auroc"):
        assert last[tag] > 0
    assert any("bias" in row for row in logs.rows(broken))
