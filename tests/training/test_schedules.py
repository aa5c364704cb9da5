"""Named learning rates and weight decay, against optax by hand."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import t5x_metrics as tm
from t5x_metrics import models
from t5x_metrics._src.step.optax_optimizer import with_weight_decay
from t5x_metrics._src.step.schedules import NamedSchedule
from tests import logs, toy
from tests.toy import Scale, batch_of, sgd

ONES = itertools.repeat(batch_of(1))
PARAMS = {
    "attention": {"kernel": np.full((2, 2, 2), 2.0), "bias": np.full((2, 2), 3.0)},
    "stacked_layer_norm": {"weight": np.full((2, 2), 4.0)},
    "PreNorm_0": {"Dense_0": {"kernel": np.full((2, 2), 5.0)}},
    "gain": np.full(2, 6.0),
}
DECAYED = {
    "attention": {"kernel": True, "bias": False},
    "stacked_layer_norm": {"weight": False},
    "PreNorm_0": {"Dense_0": {"kernel": True}},
    "gain": False,
}


class Squares:
    def get_initial_variables(self, rng, input_shapes, input_types):
        return {"params": jax.tree.map(jnp.asarray, PARAMS)}

    def loss_fn(self, params, batch, rng):
        return sum((x**2).sum() for x in jax.tree.leaves(params)) * batch["x"].sum(), {}


def by_hand(optimizer, steps):
    @jax.jit
    def step(params, state):
        updates, state = optimizer.update(jax.tree.map(lambda x: 2 * x, params), state, params)
        return optax.apply_updates(params, updates), state

    params = jax.tree.map(np.float32, PARAMS)
    state = optimizer.init(params)
    for _ in range(steps):
        params, state = step(params, state)
    return params


def assert_close(ours, theirs):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-5), ours, theirs)


@pytest.mark.parametrize(
    ("name", "warmup", "expected"),
    [
        (None, 2, [0, 2, 4, 4, 4, 4]),
        (None, 0.0, [4, 4, 4, 4, 4, 4]),
        ("linear", None, [4, 10 / 3, 8 / 3, 2, 4 / 3, 2 / 3]),
        ("linear", 1 / 3, [0, 2, 4, 3, 2, 1]),
        ("cosine", 2, [0, 2, 4, 2 + 2**0.5, 2, 2 - 2**0.5]),
        ("cosine", 8, [0, 0.5, 1, 1.5, 2, 2.5]),
        ("rsqrt", 2, [0, 2, *(4 * (2 / step) ** 0.5 for step in range(2, 6))]),
    ],
)
def test_the_rate_of_each_step(name, warmup, expected):
    schedule = NamedSchedule(4, name, warmup)
    schedule.fit_to(6)
    rates = jax.jit(lambda rate_at: rate_at(np.arange(6)))(schedule.as_pytree())
    np.testing.assert_allclose(rates, expected, rtol=1e-6)


@pytest.mark.slow
def test_a_resumed_run_applies_and_logs_what_optax_would(tmp_path):
    def train(batches):
        options = {"warmup_steps": 2, "lr_schedule": "cosine", "weight_decay": 0.5}
        trainer = tm.Trainer(Squares(), learning_rate=0.25, partitioner=toy.mesh(), **options)
        return tm.train(trainer, batches, 6, model_dir=tmp_path, stats_period=1)

    with pytest.raises(ValueError, match="ended after 3"):
        train([batch_of(1)] * 3)
    rates = optax.warmup_cosine_decay_schedule(0, 0.25, 2, 6)
    expected = by_hand(optax.adamw(rates, weight_decay=0.5, mask=DECAYED), 6)
    assert_close(train(ONES).train_state.params, expected)
    logged = [row["learning_rate"] for row in logs.rows(tmp_path)]
    np.testing.assert_allclose(logged, rates(np.arange(6)), rtol=1e-6)


def then_decayed(optimizer):
    return optax.chain(optimizer, optax.add_decayed_weights(-0.1 * 0.5, DECAYED))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (optax.lamb, optax.lamb(0.1, weight_decay=0.5, mask=DECAYED)),
        (optax.inject_hyperparams(optax.adamw), optax.adamw(0.1, weight_decay=0.5, mask=DECAYED)),
        (optax.sgd, then_decayed(optax.sgd(0.1))),
        (optax.adafactor, then_decayed(optax.adafactor(0.1))),
    ],
)
def test_the_decay_of_other_optimisers(make, expected):
    assert_close(by_hand(with_weight_decay(make, 0.5)(0.1), 2), by_hand(expected, 2))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lr_schedule": "cos"}, "one of .*'cosine'"),
        ({"warmup_steps": 2.5}, "`warmup_steps` must be a whole number"),
        ({"warmup_steps": 2, "learning_rate": lambda step: 1}, "need a number"),
        ({"weight_decay": -1}, "`weight_decay` must be a number"),
        ({"weight_decay": 1, "optimizer": optax.sgd(1), "learning_rate": None}, "already built"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(ValueError, match=message):
        tm.Trainer(Scale(), **{"learning_rate": 0.1, **options})


def test_a_loop_of_ones_own_has_no_length_to_decay_over():
    with pytest.raises(ValueError, match="only `train` knows"):
        sgd(Scale(), 1.0, lr_schedule="linear").step(batch_of(1))


GIN = """
from __gin__ import dynamic_registration
import optax
from tests.training import test_schedules
include 'train.gin'
include 'tests/one_device.gin'
MODEL = @test_schedules.Squares()
TRAIN_BATCHES = @test_schedules.ones()
TRAIN_STEPS = 4
LEARNING_RATE = 0.25
"""
OWN_BINDINGS = """
LEARNING_RATE = @optax.warmup_constant_schedule()
optax.warmup_constant_schedule.init_value = 0.0
optax.warmup_constant_schedule.peak_value = 0.25
optax.warmup_constant_schedule.warmup_steps = %{prefix}WARMUP_STEPS
optax.adamw.weight_decay = %{prefix}WEIGHT_DECAY
"""


def ones():
    return ONES


def train_by_gin(command, folder, bindings, prefix, **options):
    macros = f"{prefix}WARMUP_STEPS = 2\n{prefix}WEIGHT_DECAY = 0.5\n"
    (folder / "run.gin").write_text(GIN + macros + bindings.format(prefix=prefix))
    flags = f"--gin_file={folder}/run.gin", f"--gin.MODEL_DIR={folder}/run"
    return command("train", *flags, **options)


@pytest.mark.parametrize(
    ("own", "macro"),
    [(OWN_BINDINGS, "WARMUP_STEPS"), ("optax.adamw.weight_decay = %WEIGHT_DECAY", "WEIGHT_DECAY")],
    ids=["schedule", "decay"],
)
def test_a_binding_of_ones_own_cannot_borrow_the_trainers_macro(command, tmp_path, own, macro):
    printed = train_by_gin(command, tmp_path, own, "", status=1)
    assert f"{macro} is bound to optax." in printed
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "prefix", "mask"),
    [("", "", DECAYED), (OWN_BINDINGS, "OWN_", None)],
    ids=["ours", "own"],
)
def test_the_macros_and_a_config_with_its_own(command, tmp_path, own, prefix, mask):
    train_by_gin(command, tmp_path, own, prefix)
    adamw = optax.adamw(optax.linear_schedule(0, 0.25, 2), weight_decay=0.5, mask=mask)
    expected = by_hand(optax.chain(optax.clip_by_global_norm(1.0), adamw), 4)
    assert_close(models.load_variables(tmp_path / "run")["params"], expected)
