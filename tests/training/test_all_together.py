"""A run that uses all of the trainer at once resumes exactly."""

import signal

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import t5x_metrics as tm
from t5x_metrics import models
from tests import logs, toy
from tests.training.test_resume import SignalAt

pytestmark = [pytest.mark.slow, pytest.mark.thorough]
POINTS = np.random.default_rng(0).normal(size=(22, 2)).astype(np.float32)
LOSS_BY_SIDE = tm.by_group(tm.with_error(tm.Average), ["left", "right"])


def network(rngs):
    return nnx.Sequential(
        nnx.Linear(2, 4, rngs=rngs),
        nnx.BatchNorm(4, rngs=rngs),
        nnx.Dropout(0.25, rngs=rngs),
        nnx.Linear(4, 1, rngs=rngs),
    )


def loss_fn(module, batch, step, rngs):
    x = batch["x"]
    predictions = module(x + batch["noise"] * rngs.normal(x.shape) / (step + 1))[:, 0]
    losses = (predictions - x.sum(axis=1)) ** 2
    return losses.mean(), {
        "error": tm.with_error(tm.Average).from_model_output(losses),
        "by_side": LOSS_BY_SIDE.from_model_output(losses, groups=x[:, 0] > 0),
        "smoothed": tm.MovingAverage.with_decay(0.5).from_model_output(losses),
    }


class Loader:
    """Batches of 8, 8 and 6 rows, in a new order each epoch."""

    def set_epoch(self, epoch):
        self._points = np.random.default_rng(epoch).permutation(POINTS)

    def __iter__(self):
        return iter([{"x": x, "noise": 0.1} for x in np.split(self._points, [8, 16])])


def on_plateau(learning_rate):
    return optax.chain(optax.adam(learning_rate), optax.contrib.reduce_on_plateau(0.5, patience=2))


def train(folder, stop_at=None):
    trainer = tm.Trainer(
        tm.NnxModel(network, loss_fn),
        optimizer=on_plateau,
        learning_rate=0.1,
        warmup_steps=0.2,
        lr_schedule="cosine",
        weight_decay=0.1,
        trainable="layers/[13]",
        ema_decay=0.5,
        num_microbatches=2,
        gradient_noise=True,
        partitioner=toy.mesh(2),
    )
    early_stopping = tm.EarlyStoppingAction(("dev", "error"), "min", patience=9, against="best")
    return tm.train(
        trainer,
        Loader(),
        epochs=3,
        model_dir=folder,
        stats_period=3,
        eval_period=2,
        eval_batches={"dev": [{"x": POINTS[:8], "noise": 0.1}]},
        inference_eval=lambda state: {"bias": state.params["layers"]["3"]["bias"]},
        keep_best=("dev", "error"),
        actions={
            "TRAIN": [tm.NonFiniteGuard()],
            "TRAIN_EVAL": [early_stopping, SignalAt(stop_at, signal.SIGINT)],
        },
        writers=[tm.JsonlWriter],
    )


def test_a_resume_inside_an_epoch_and_a_window_changes_nothing(tmp_path):
    unbroken, resumed = tmp_path / "unbroken", tmp_path / "resumed"
    expected = train(unbroken).train_state
    with pytest.raises(KeyboardInterrupt):
        train(resumed, stop_at=4)
    assert logs.saved_steps(resumed)[-1] == 4
    jax.tree.map(np.testing.assert_array_equal, train(resumed).train_state, expected)

    for collection in ("train", "training_eval/dev", "inference_eval/eval"):
        ours, theirs = (logs.rows(run, collection) for run in (resumed, unbroken))
        assert logs.without_timing(ours) == logs.without_timing(theirs)
    best = (models.load_variables(f"{run}@best") for run in (resumed, unbroken))
    jax.tree.map(np.testing.assert_array_equal, *best)

    last = logs.rows(resumed)[-1]
    assert (last["step"], last["total/examples"], last["total/epochs"]) == (9, 66, 3)
    assert last["error"] > 0 and last["error/stderr"] > 0 and last["gradient_noise/variance"] > 0
