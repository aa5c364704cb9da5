"""The logic behind the adapter, on small stand-ins with T5X's attribute names and file formats."""

import dataclasses
import functools

import flax.core
import flax.serialization
import flax.struct
import flax.traverse_util
import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore

import t5x_metrics as tm
from t5x_metrics import models
from t5x_metrics._src.interop.t5x.models import SummingModel
from t5x_metrics._src.interop.t5x.step import (
    Carried,
    StateOptimizer,
    t5x_eval_step,
    t5x_loss_form,
    t5x_train_step,
)
from t5x_metrics._src.models.protocol import abilities_of
from t5x_metrics._src.step.train_step import Schedules, StepConfig
from tests import toy
from tests.models.test_t5 import V1_0, V1_1, params_of

BATCH = {
    "x": np.array([[8, 0, 0], [2, 2, 2]], np.float32),
    "decoder_loss_weights": np.array([[1, 0, 0], [1, 1, 1]], np.float32),
}


def factor_and_weights(setting, batch):
    weights = batch["decoder_loss_weights"]
    if setting == "per sequence":
        weights = weights / weights.sum(axis=1, keepdims=True)
    return weights.sum() if isinstance(setting, str) else setting, weights


class Normalising(toy.Scale):
    def __init__(self, factor):
        self._loss_normalizing_factor = factor

    def loss_fn(self, params, batch, rng):
        factor, weights = factor_and_weights(self._loss_normalizing_factor, batch)
        loss = (params["w"] * batch["x"] * weights / (1 if factor is None else factor)).sum()
        return loss, {"z_loss": tm.AveragePerStep(total=loss / 2)}

    def eval_fn(self, params, batch):
        return self.loss_fn(params, batch, None)


@pytest.mark.parametrize(
    ("factor", "loss"), [("real", 3.5), ("per sequence", 5), (7.0, 2), (None, 14)]
)
def test_a_normalising_model_is_corrected(factor, loss):
    model = Normalising(factor)
    trainer = toy.sgd(SummingModel(model, factor_and_weights), 1.0, num_microbatches=2)
    logged = toy.run(trainer, BATCH)
    gradient = 1 - float(trainer.train_state.params["w"])
    assert [logged["loss"], 2 * logged["z_loss"], gradient] == pytest.approx([loss] * 3)
    assert model._loss_normalizing_factor == factor


def test_the_plugin_probes_a_model_that_declares_nothing():
    model = abilities_of(Normalising("real"))
    sharding = toy.mesh().placement.batch_sharding
    config = StepConfig(model, StateOptimizer(), 2, None, None, sharding, None, False)
    state = State(jnp.int32(0), {"w": jnp.ones(())})
    config = dataclasses.replace(config, loss_form=t5x_loss_form(config, state, BATCH))
    schedules = Schedules(jax.random.PRNGKey, lambda step: 1.0)
    step = jax.jit(functools.partial(t5x_train_step, config, schedules))
    (state, _), _ = step(Carried(state, jnp.int32(0)), BATCH)
    assert state.params["w"] == 1 - 3.5


def test_divisions_by_row_or_in_auxiliary_losses_are_not_refused():
    class PerRow(toy.Scale):
        def loss_fn(self, params, batch, rng):
            weights, losses = batch["decoder_loss_weights"], params["w"] * batch["x"]
            aux = tm.AuxLosses.from_model_output(losses.sum() / weights.sum())
            return (losses.sum(axis=1) / weights.sum(axis=1)).sum(), {"aux": aux}

    assert toy.run(toy.sgd(PerRow(), num_microbatches=2), BATCH)["loss"] == 10


class State(flax.struct.PyTreeNode):
    """Plain SGD behind the methods of T5X's train state."""

    step: jax.Array
    params: dict
    flax_mutables: flax.core.FrozenDict = flax.struct.field(default_factory=flax.core.FrozenDict)

    def apply_gradient(self, grads, learning_rate):
        params = jax.tree.map(lambda p, g: p - learning_rate * g, self.params, grads)
        return State(self.step + 1, params)

    def replace_step(self, step):
        return self.replace(step=step)

    def replace_flax_mutables(self, flax_mutables):
        return self.replace(flax_mutables=flax_mutables)


def test_our_step_on_t5xs_state_with_the_guard():
    model = SummingModel(Normalising("real"), factor_and_weights)
    config = StepConfig(
        abilities_of(model),
        optimizer=StateOptimizer(),
        num_microbatches=2,
        weight_metrics_computer=None,
        peak_flops=None,
        batch_sharding=toy.mesh().placement.batch_sharding,
        param_shardings=None,
        skip_non_finite=True,
    )
    schedules = Schedules(jax.random.PRNGKey, lambda step: jnp.where(step == 1, jnp.nan, 1.0))
    step = jax.jit(functools.partial(t5x_train_step, config, schedules))
    state, skipped, history = State(jnp.int32(0), {"w": jnp.ones(())}), jnp.int32(0), []
    for _ in range(3):
        (state, skipped), _ = step(Carried(state, skipped), BATCH)
        history.append((state.step, skipped, state.params["w"]))
    assert history == [(1, 0, -2.5), (2, 1, -2.5), (3, 0, -6)]
    assert t5x_eval_step(abilities_of(model), state, BATCH)["loss"].compute() == -21


def test_a_moving_average_is_a_plain_mean_in_t5xs_evaluation():
    halving = tm.MovingAverage.with_decay(0.5)
    model = abilities_of(toy.Scale(lambda w, b, rng: {"x": halving.from_model_output(b["x"])}))
    step = jax.jit(functools.partial(t5x_eval_step, model, State(0, {"w": 1.0})))
    first, second = (step(toy.batch_of(x)) for x in (1, 4))
    assert tm.Accumulator.create(first).add(first).add(second).compute()["x"] == 2.5


def save_legacy(folder, step, params):
    index = {}
    for name, array in flax.traverse_util.flatten_dict(params, sep=".").items():
        index[name] = np.asarray(array)
        if array.ndim > 1:
            store = {"driver": "file", "path": f"{folder}/checkpoint_{step}/target.{name}"}
            options = {"create": True, "dtype": np.float32, "shape": array.shape}
            stored = tensorstore.open({"driver": "zarr", "kvstore": store}, **options).result()
            stored.write(index[name]).result()
            index[name] = stored.spec().to_json() | {
                "kvstore": {"driver": "gcs", "path": "elsewhere"}
            }
    content = {
        "version": 3,
        "optimizer": {"target": flax.traverse_util.unflatten_dict(index, sep=".")},
    }
    (folder / f"checkpoint_{step}/checkpoint").write_bytes(
        flax.serialization.msgpack_serialize(content)
    )


def save_orbax(folder, step, params):
    ocp.PyTreeCheckpointer().save(
        folder / f"{step}/state", {"target": params, "state": {"step": step}}
    )


@pytest.mark.parametrize(
    ("save", "config"), [(save_legacy, V1_1), (save_orbax, V1_1), (save_orbax, V1_0)]
)
def test_the_latest_t5x_checkpoint_loads_with_its_sizes(tmp_path, save, config):
    save(tmp_path, 9, jax.tree.map(jnp.zeros_like, params_of(config)))
    save(tmp_path, 10, params_of(config))
    assert models.load_config(tmp_path) == config
    jax.tree.map(
        np.testing.assert_array_equal, models.load_variables(tmp_path)["params"], params_of(config)
    )
    (earlier,) = tmp_path.glob("*9")
    assert not models.load_variables(earlier)["params"]["token_embedder"]["embedding"].any()
    (tmp_path / "config.gin").write_text("network.T5Config.mlp_activations = ('silu', 'linear')")
    assert models.load_config(tmp_path).mlp_activations == ("silu", "linear")


def test_a_t5x_checkpoint_of_another_network(tmp_path):
    save_orbax(tmp_path, 1, {"dense": np.ones(2)})
    with pytest.raises(ValueError, match="not a T5 as in T5X's"):
        models.load_config(tmp_path)
