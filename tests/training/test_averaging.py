"""Averaged weights. Each step of `Scale` on a batch of ones takes 1 from `w`."""

import functools
import itertools

import jax.numpy as jnp
import numpy as np
import pytest

import t5x_metrics as tm
from t5x_metrics import cli, models
from tests import toy

ONE = toy.batch_of(1)


class WithFrozen(toy.Scale):
    trainable = "w"

    def get_initial_variables(self, rng, input_shapes, input_types):
        return {"params": {"w": jnp.ones(()), "frozen": jnp.arange(2)}}

    def loss_fn(self, params, batch, dropout_rng, step):
        loss, _ = super().loss_fn(params, batch, dropout_rng)
        return loss, {"at": tm.Max.from_model_output(step)}


def average(steps, decay):
    steps = np.array(steps)
    return pytest.approx(np.average(1.0 - steps, weights=decay ** (steps[-1] - steps)), rel=1e-5)


def train(folder, steps, decay, **options):
    trainer = toy.sgd(WithFrozen(), 1.0, ema_decay=decay)
    options |= {"model_dir": folder, "writers": [], "eval_batches": {"dev": [ONE]}}
    return tm.train(trainer, itertools.repeat(ONE), steps, **options)


def evaluated(result):
    return result.metrics["training_eval/dev"]["loss"].value


@pytest.mark.slow
@pytest.mark.parametrize("decay", [0.5, 0.9999])
def test_the_average_gives_the_start_no_weight(decay):
    trainer = toy.sgd(WithFrozen(), 1.0, ema_decay=decay)
    toy.run(trainer, *[ONE] * 20)
    assert trainer.train_state.params["w"] == -19
    assert trainer.train_state.ema.params["frozen"] is None
    assert trainer.evaluate([ONE])["loss"].value == average(range(1, 21), decay)


@pytest.mark.slow
def test_all_that_reads_a_run_gets_the_average(tmp_path):
    def measure(train_state):
        return {"w": train_state.params["w"]}

    result = train(tmp_path / "run", 4, 0.5, inference_eval=measure)
    expected = average([1, 2, 3, 4], 0.5)
    assert evaluated(result) == expected
    assert result.metrics["inference_eval/eval"]["w"].value == expected
    params = models.load_variables(tmp_path / "run")["params"]
    assert (params["w"], list(params["frozen"])) == (expected, [0, 1])

    results = cli.run_evaluation(
        WithFrozen(),
        checkpoint=str(tmp_path / "run"),
        output_dir=str(tmp_path / "eval"),
        data=cli.DataConfig(eval_batches={"dev": [ONE]}),
        writers=[],
    )
    values = toy.plain(results["training_eval/dev"])
    assert (values["loss"], values["at"]) == (expected, 4)


@pytest.mark.slow
def test_averaging_is_switched_on_at_a_resume_and_never_dropped(tmp_path):
    resume = functools.partial(train, tmp_path)
    resume(2, None)
    resume(4, 0.5)
    assert evaluated(resume(6, 0.5)) == average([3, 4, 5, 6], 0.5)
    with pytest.raises(ValueError, match="would be lost without `ema_decay`"):
        resume(7, None)
    assert models.load_variables(tmp_path)["params"]["w"] == average([3, 4, 5, 6], 0.5)


@pytest.mark.slow
def test_a_skipped_step_is_not_averaged():
    trainer = toy.sgd(toy.Scale(), 1.0, ema_decay=0.5)
    batches = [ONE, toy.batch_of(np.nan), ONE]
    result = tm.train(trainer, batches, 3, writers=[], actions={"TRAIN": [tm.NonFiniteGuard()]})
    assert float(result.train_state.averaged().params["w"]) == average([1, 2], 0.5)


@pytest.mark.parametrize("decay", [0, 1, True, "0.9"])
def test_a_decay_lies_between_0_and_1(decay):
    with pytest.raises(ValueError, match="`ema_decay"):
        toy.sgd(toy.Scale(), ema_decay=decay)
