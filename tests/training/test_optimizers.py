"""The optimiser applies the settings that are logged, or says that it does not."""

import itertools

import jax.numpy as jnp
import optax
import pytest

import t5x_metrics as tm
from tests import toy
from tests.toy import Scale, batch_of

INJECTED = optax.inject_hyperparams(optax.sgd)
RISING = optax.linear_schedule(0.0, 1.0, 2)  # 0, 0.5, 1, 1


def trainer_of(optimizer, rate=None, model=None):
    return tm.Trainer(
        model or Scale(), optimizer=optimizer, learning_rate=rate, partitioner=toy.mesh()
    )


def distance(trainer):
    return float(trainer.train_state.params["w"]) - 1


def nested(learning_rate):
    def outer(factor):
        return optax.chain(INJECTED(learning_rate), optax.scale(factor))

    return optax.inject_hyperparams(outer)(1.0)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [
        (INJECTED, 2.5),
        (lambda learning_rate: optax.chain(optax.clip(9.0), INJECTED(learning_rate)), 2.5),
        (lambda learning_rate: optax.inject_hyperparams(optax.scale)(-learning_rate), 2.5),
        (lambda learning_rate: optax.partition({0: INJECTED(learning_rate)}, {"w": 0}), 2.5),
        (lambda learning_rate: optax.apply_if_finite(INJECTED(learning_rate), 1), 2.5),
        (nested, 2.5),
        (lambda learning_rate: optax.MultiSteps(INJECTED(learning_rate), 2), 0.5 + 1),
    ],
)
def test_an_injected_rate_follows_its_schedule(optimizer, expected, caplog):
    trainer = trainer_of(optimizer, RISING)
    assert toy.run(trainer, *[batch_of(-1)] * 4)["learning_rate"] == 2.5 / 4
    assert distance(trainer) == expected
    assert not caplog.messages


def test_a_schedule_free_optimiser_equals_its_recurrence(caplog):
    z = x = weights = 0.0
    for rate in (0.5, 1.0, 1.0):
        z += rate
        weights += rate**2
        x += (z - x) * rate**2 / weights
    trainer = trainer_of(optax.contrib.schedule_free_sgd, RISING)
    toy.run(trainer, *[batch_of(-1)] * 4)
    assert distance(trainer) == pytest.approx(0.9 * x + 0.1 * z, rel=1e-5)
    assert "schedule_free_eval_params" in caplog.text


@pytest.mark.parametrize("optimizer", [optax.rprop, lambda learning_rate: optax.sgd(0.5)])
def test_a_rate_that_is_not_read_is_not_logged(optimizer, caplog):
    assert "learning_rate" not in toy.run(
        trainer_of(optimizer, RISING), batch_of(1), batch_of(1, 1)
    )
    (warning,) = caplog.messages
    assert "do not read `learning_rate`" in warning


@pytest.mark.slow
@pytest.mark.parametrize("is_built", [False, True])
def test_a_rate_that_is_changed_at_a_resume(is_built, tmp_path, caplog):
    for steps, rate in [(2, 1.0), (4, 0.25)]:
        trainer = trainer_of(INJECTED(rate)) if is_built else trainer_of(INJECTED, rate)
        tm.train(trainer, itertools.repeat(batch_of(-1)), steps, model_dir=tmp_path, writers=[])
    assert distance(trainer) == (4 if is_built else 2.5)
    assert ("checkpoint's `learning_rate`, 1.0, and not with 0.25" in caplog.text) == is_built


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("is_frozen", [False, True])
def test_training_a_half_precision_parameter_warns_before_the_first_step(dtype, is_frozen, caplog):
    class Half:
        def get_initial_variables(self, *args):
            return {"params": {"base": jnp.ones((), dtype), "w": jnp.ones(())}}

        def loss_fn(self, params, batch, rng):
            return (params["base"] * params["w"] * batch["x"]).sum(), {}

    def adam(learning_rate):
        return optax.selective_transform(
            optax.adam(learning_rate), freeze_mask={"base": is_frozen, "w": False}
        )

    trainer_of(adam, 0.001, Half()).initialize(batch_of(1))
    assert (f"base in {jnp.dtype(dtype)}" in caplog.text) != is_frozen
