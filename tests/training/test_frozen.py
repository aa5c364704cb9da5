"""Frozen parameters, and a start from variables that lack some."""

import logging

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import t5x_metrics as tm
from t5x_metrics._src.base.trees import by_name
from tests import toy

BATCH = {"x": np.random.default_rng(0).normal(size=(8, 64)).astype(np.float32)}


class Layers:
    def __init__(self, dtype=jnp.float32, width=16, **attributes):
        self._dtype, self._width = dtype, width
        vars(self).update(attributes)

    def get_initial_variables(self, rng, input_shapes, input_types):
        first, second = jax.random.split(rng)
        body = jax.random.normal(first, (64, self._width), self._dtype) / 8
        head = {"kernel": jax.random.normal(second, (self._width, 2)), "bias": jnp.ones(2)}
        return {"params": {"body": {"kernel": body}, "head": head}}

    def loss_fn(self, params, batch, dropout_rng):
        hidden = jnp.tanh(batch["x"] @ params["body"]["kernel"])
        return ((hidden @ params["head"]["kernel"] + params["head"]["bias"]) ** 2).sum(), {}


def started(model, variables=None, **options):
    trainer = toy.sgd(model, **options)
    trainer.initialize(BATCH, variables)
    return trainer


@pytest.mark.slow
def test_training_a_part_equals_optax_on_that_part_alone(caplog):
    model = Layers(jnp.bfloat16)
    trainer = tm.Trainer(
        model,
        optimizer=lambda learning_rate: optax.chain(
            optax.add_decayed_weights(0.5), optax.sgd(learning_rate, momentum=0.9)
        ),
        learning_rate=0.1,
        max_grad_norm=1.0,
        num_microbatches=2,
        partitioner=toy.mesh(2, shard_params_over_data=True),
        weight_metrics_computer=tm.WeightMetricsComputer(),
        trainable="^head/",
    )
    trainer.initialize(BATCH)
    start = jax.tree.map(np.array, trainer.train_state.params)
    summary = toy.run(trainer, BATCH, BATCH, BATCH)

    optimizer = optax.chain(
        optax.clip_by_global_norm(1.0), optax.add_decayed_weights(0.5), optax.sgd(0.1, 0.9)
    )

    @jax.jit
    def step(head, state):
        gradient = jax.grad(lambda x: model.loss_fn(start | {"head": x}, BATCH, None)[0])(head)
        updates, state = optimizer.update(gradient, state, head)
        return optax.apply_updates(head, updates), state

    head, state = start["head"], optimizer.init(start["head"])
    for _ in range(3):
        head, state = step(head, state)
    params = trainer.train_state.params
    np.testing.assert_allclose(params["head"]["kernel"], head["kernel"], atol=1e-5)
    np.testing.assert_array_equal(params["body"]["kernel"], start["body"]["kernel"], strict=True)
    assert "weight_rms/head/bias" in summary
    assert not [
        name for name in [*summary, *by_name(trainer.train_state.opt_state)] if "body" in name
    ]
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


@pytest.mark.slow
def test_a_frozen_matrix_is_neither_copied_nor_differentiated():
    trainer = started(Layers(width=4096, trainable="head"), num_microbatches=2)
    body = trainer.train_state.params["body"]["kernel"]
    address, size = body.unsafe_buffer_pointer(), body.nbytes
    summary = toy.run(trainer, BATCH)
    assert trainer.train_state.params["body"]["kernel"].unsafe_buffer_pointer() == address
    (program,) = trainer.compiled.programs.values()
    assert program.memory_analysis().temp_size_in_bytes < size / 2
    flops = summary["timing/model_flops_per_second"] * summary["timing/seconds"]
    assert flops == pytest.approx(2 * 8 * 4096 * (64 + 2 * 2), rel=1e-3)


def test_the_argument_wins_over_the_models_pattern_and_a_miss_shows_names():
    with pytest.raises(ValueError, match=r"'tail'.*no parameter.*body/kernel, head/bias"):
        started(Layers(trainable="head"), trainable="tail")
    with pytest.raises(ValueError, match="`trainable` is no regular expression"):
        toy.sgd(Layers(), trainable="*head")
    with pytest.raises(TypeError, match="`new_parameters` must be a regular expression"):
        toy.sgd(Layers(), new_parameters=True)


@pytest.mark.slow
def test_what_a_checkpoint_lacks_starts_as_in_a_new_model(caplog):
    body = {"kernel": np.ones((64, 16), np.float32)}
    old_head = {"kernel": np.ones((16, 5)), "scale": np.ones(5), "bias": np.full(2, 7.0)}
    with caplog.at_level(logging.INFO):
        trainer = started(
            Layers(), {"params": {"body": body, "head": old_head}}, new_parameters="head"
        )
    params, new = trainer.train_state.params, started(Layers()).train_state.params
    np.testing.assert_array_equal(params["body"]["kernel"], body["kernel"])
    np.testing.assert_array_equal(params["head"]["bias"], old_head["bias"])
    np.testing.assert_array_equal(params["head"]["kernel"], new["head"]["kernel"])
    assert "Newly initialised params: head/kernel." in caplog.text
    assert "Not taken from the checkpoint's params: head/kernel, head/scale." in caplog.text

    own = started(Layers(new_parameters="head"), {"params": {"body": body}}).train_state.params
    np.testing.assert_array_equal(own["head"]["kernel"], new["head"]["kernel"])
    with pytest.raises(ValueError, match=r"head/kernel: \(16, 5\) there"):
        started(Layers(new_parameters="head"), {"params": {"body": body, "head": old_head}})
    with pytest.raises(ValueError, match=r"(?s)NEW_PARAMETERS.*head/kernel: absent there"):
        started(Layers(), {"params": {"body": body}}, new_parameters="bias")


def test_no_random_values_are_made_for_what_the_checkpoint_has():
    made = []

    class Watched(toy.Scale):
        def get_initial_variables(self, rng, input_shapes, input_types):
            def make(name):
                return jax.pure_callback(lambda: made.append(name) or np.float32(1), jnp.ones(()))

            return {"params": {"w": make("w"), "new": make("new")}}

    started(Watched(), {"params": {"w": 2.0}}, new_parameters="new")
    assert made == ["new"]
