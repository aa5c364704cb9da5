"""Optimisers that read the loss."""

import jax
import numpy as np
import optax
import pytest

import t5x_metrics as tm
from tests import toy


def on_plateau(learning_rate):
    plateau = optax.contrib.reduce_on_plateau(factor=0.5, patience=1)
    return optax.chain(optax.sgd(learning_rate), plateau)


def polyak(learning_rate):
    return optax.polyak_sgd(max_learning_rate=learning_rate)


def every_second_step(learning_rate):
    return optax.MultiSteps(on_plateau(learning_rate), 2)


@pytest.mark.slow
@pytest.mark.parametrize("make", [on_plateau, polyak, every_second_step])
def test_an_optimiser_gets_the_whole_batchs_loss(make):
    trainer = tm.Trainer(
        toy.Scale(), optimizer=make, learning_rate=0.01, num_microbatches=2, partitioner=toy.mesh()
    )
    optimizer = make(0.01)
    update, w = jax.jit(optimizer.update), np.float32(1)
    state = optimizer.init(w)
    for total in np.float32([2, 1, 3, 4, 5, 60]):
        summary = toy.run(trainer, toy.batch_of(-1, total + 1))
        change, state = update(total, state, w, value=w * total)
        w += change
        assert trainer.train_state.params["w"] == pytest.approx(float(w), abs=1e-6)
        if make is on_plateau:
            applied = summary["learning_rate"] * summary["learning_rate/plateau_scale"]
            assert applied == pytest.approx(float(-change / total))
    assert make is polyak or summary["learning_rate/plateau_scale"] < 1


class Matrix(toy.Scale):
    def get_initial_variables(self, rng, input_shapes, input_types):
        return {"params": {"w": np.ones((1, 1), np.float32)}}


@pytest.mark.slow
def test_a_weight_decay_falls_with_the_plateau_and_waits_for_an_accumulated_step():
    options = {"learning_rate": 0.01, "weight_decay": 10.0, "partitioner": toy.mesh()}
    trainer = tm.Trainer(Matrix(), optimizer=every_second_step, **options)
    optimizer = optax.MultiSteps(optax.chain(optax.add_decayed_weights(10.0), on_plateau(0.01)), 2)
    update, w = jax.jit(optimizer.update), np.float32(1)
    state = optimizer.init(w)
    for x in np.float32([1, 2, 3, 4, 5, 6]):
        summary = toy.run(trainer, toy.batch_of(x))
        change, state = update(x, state, w, value=w * x)
        w += change
        assert trainer.train_state.params["w"].item() == pytest.approx(float(w), abs=1e-6)
    assert summary["learning_rate/plateau_scale"] < 1
