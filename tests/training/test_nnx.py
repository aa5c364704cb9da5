"""NNX and Equinox modules, against plain loops of those libraries."""

import functools
import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import t5x_metrics as tm
from examples import equinox_model, nnx_model
from t5x_metrics import models
from tests import toy

BATCH = {"x": np.ones((8, 4), np.float32)}


def assert_close(ours, theirs):
    jax.tree.map(functools.partial(np.testing.assert_allclose, rtol=1e-4, atol=1e-5), ours, theirs)


@pytest.mark.slow
@pytest.mark.parametrize("microbatches", [pytest.param(1, marks=pytest.mark.thorough), 2])
def test_batch_norm_trains_as_in_a_plain_nnx_loop(microbatches, caplog):
    make = functools.partial(nnx_model.Network, dropout_rate=0.0)
    network, model = make(nnx.Rngs(7)), tm.NnxModel(make, nnx_model.loss_fn)
    *batches, held_out = itertools.islice(nnx_model.batches(0), 6)
    result = tm.train(
        toy.sgd(model, 0.1, partitioner=toy.mesh(2), num_microbatches=microbatches),
        batches,
        5,
        initial_variables=model.variables(network),
        eval_batches={"dev": [held_out]},
        writers=[],
    )

    @nnx.jit
    def step(network, optimizer, batch):
        parts = [{k: v[i::microbatches] for k, v in batch.items()} for i in range(microbatches)]

        def loss(network):
            return sum(nnx_model.loss_fn(network, part)[0] for part in parts) / microbatches

        optimizer.update(network, nnx.grad(loss)(network))

    optimizer = nnx.Optimizer(network, optax.sgd(0.1), wrt=nnx.Param)
    for batch in batches:
        step(network, optimizer, batch)
    network.eval()
    trained = model.module(result.train_state)
    for kind in (nnx.Param, nnx.BatchStat):
        assert_close(*(nnx.to_pure_dict(nnx.state(each, kind)) for each in (trained, network)))
    loss = nnx.jit(lambda network: nnx_model.loss_fn(network, held_out)[0])
    assert_close(result.metrics["training_eval/dev"]["loss"].value, loss(network))
    assert_close(loss(trained), loss(network))
    assert "The loss of" not in caplog.text


class Stack(nnx.Module):
    """Has a sharded layer, a bare array, two stacked dropout streams and an intermediate."""

    def __init__(self, *, rngs):
        sharded = nnx.with_partitioning(nnx.initializers.ones, ("embed", "mlp"))
        self.layers = nnx.List([nnx.Linear(4, 64, kernel_init=sharded, rngs=rngs)])
        self.table = jnp.ones(64)

        @nnx.split_rngs(splits=2)
        @nnx.vmap
        def make(rngs):
            return nnx.Dropout(0.5, rngs=rngs)

        self.dropouts = make(rngs)

    def __call__(self, x):
        x = self.layers[0](x) * self.table
        outputs = nnx.vmap(lambda dropout: dropout(x))(self.dropouts)
        self.outputs = nnx.data(nnx.Intermediate(outputs))
        return outputs


def kept_units(module, batch, step, rngs, training):
    assert training != module.dropouts.deterministic
    outputs = module(batch["x"])
    prints = ((outputs != 0) * jnp.arange(64.0) ** 2).sum(axis=(1, 2))
    values = {"first": prints[0], "second": prints[1], "noise": rngs.normal(()), "step": step}
    metrics = {name: tm.Std.from_model_output(value) for name, value in values.items()}
    means = {f"mean_{name}": tm.Average.from_model_output(x) for name, x in values.items()}
    return outputs.sum(), metrics | means | {"kept": tm.Average.from_model_output(outputs != 0)}


@pytest.mark.slow
def test_streams_modes_and_partitioning():
    model = tm.NnxModel(Stack, kept_units)
    trainer = toy.sgd(model, partitioner=toy.mesh(1, 2), num_microbatches=2, trainable="0/kernel")
    first, second = toy.run(trainer, BATCH), toy.run(trainer, BATCH)
    assert 0.4 < first["kept"] < 0.6
    assert first["first"] > 0 and first["noise"] > 0  # Between microbatches.
    assert len({first["mean_first"], first["mean_second"], second["mean_first"]}) == 3
    assert second["mean_step"] == 1
    assert trainer.evaluate([BATCH])["kept"].value == 1
    kernel = model.module(trainer.train_state).layers[0].kernel[...]
    assert kernel.sharding.shard_shape(kernel.shape) == (4, 32)


def test_a_loss_function_returns_one_value_or_two():
    model = tm.NnxModel(lambda rngs: nnx.Dropout(0.5), lambda module, batch: (0.0, {}, None))
    with pytest.raises(TypeError, match="returned 3 values"):
        model.loss_fn({}, BATCH, None)


def test_a_module_is_not_its_maker():
    with pytest.raises(TypeError, match="`make_module` must build the module"):
        tm.NnxModel(nnx.Dropout(0.5), kept_units)
    with pytest.raises(TypeError, match="returned a dict"):
        tm.NnxModel(lambda streams: {}, kept_units)


@pytest.mark.slow
def test_the_nnx_example_learns_and_its_run_gives_the_module_back(tmp_path, capsys):
    result = nnx_model.main(tmp_path)
    assert result.metrics["training_eval/validation"]["accuracy"].value > 0.9
    assert "are inside: [1 0]" in capsys.readouterr().out
    model = tm.NnxModel(nnx_model.Network, nnx_model.loss_fn)
    saved = model.variables(model.module(models.load_variables(tmp_path)))
    state = result.train_state
    assert_close(saved, {"params": state.params, **state.flax_mutables})


@pytest.mark.slow
def test_the_equinox_example_equals_a_plain_optax_loop(tmp_path):
    result = equinox_model.main(tmp_path)
    assert result.metrics["training_eval/validation"]["loss"].value < 1e-3

    network, optimizer = equinox_model.make_network(jax.random.key(3)), optax.adamw(0.01)
    params = eqx.filter(network, eqx.is_array)
    batches = list(itertools.islice(equinox_model.batches(0), 5))
    trainer = tm.Trainer(equinox_model.Wave(), learning_rate=0.01, num_microbatches=2)
    trainer.initialize(batches[0], {"params": params})
    toy.run(trainer, *batches)

    @eqx.filter_jit
    def step(network, state, batch):
        def loss(network):
            return ((jax.vmap(network)(batch["x"]) - batch["y"]) ** 2).mean()

        gradients, arrays = eqx.filter_grad(loss)(network), eqx.filter(network, eqx.is_array)
        updates, state = optimizer.update(gradients, state, arrays)
        return eqx.apply_updates(network, updates), state

    state = optimizer.init(params)
    for batch in batches:
        network, state = step(network, state, batch)
    assert_close(trainer.train_state.params, eqx.filter(network, eqx.is_array))


def test_a_module_has_its_own_types_though_it_was_trained_in_float32():
    make = functools.partial(nnx.Linear, 1, 1, use_bias=False, param_dtype=jnp.bfloat16)
    stored = {"params": {"kernel": np.full((1, 1), 3, np.float32)}}
    kernel = tm.NnxModel(make, lambda module, batch: 0).module(stored).kernel[...]
    assert (kernel.dtype, kernel.item()) == (jnp.bfloat16, 3)
