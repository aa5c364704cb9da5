import clu.metrics
import flax.linen as nn
import jax
import jax.numpy as jnp
import metrax
import numpy as np
import optax
import pytest
from flax import nnx

import t5x_metrics as tm
from tests import toy
from tests.toy import Scale, batch_of, mesh, run, sgd


def tokens(*rows):
    padded = np.array([row + [99.0] * (3 - len(row)) for row in rows], np.float32)
    return {"x": padded, "mask": (padded != 99).astype(np.float32)}


def gradient(trainer):
    """Of a `Scale` after one step at a learning rate of 1."""
    return 1 - float(trainer.train_state.params["w"])


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.parametrize(
    ("normalizer", "rows", "expected"),
    [
        (toy.real_tokens, ([8], [2, 2, 2]), 3.5),
        (toy.real_tokens, ([3], [1.5, 1.5, 1.2]), 1.8),
        (toy.real_tokens, ([], [2, 4]), 3),
        (toy.real_tokens, ([], []), 0),
        (lambda batch: 7, ([8], [2, 2, 2]), 2),
        (None, ([8], [2, 2, 2]), 14),
    ],
)
def test_the_loss_is_normalised_over_the_whole_batch(microbatches, normalizer, rows, expected):
    def half(w, batch, rng):
        return {"half": tm.LossTerm.from_model_output(w * batch["x"] / 2, mask=batch["mask"])}

    trainer = sgd(Scale(half, normalizer), 1.0, num_microbatches=microbatches)
    logged = run(trainer, tokens(*rows))
    assert [logged["loss"], 2 * logged["half"], gradient(trainer)] == pytest.approx([expected] * 3)


@pytest.mark.parametrize("microbatches", [1, 4])
def test_auxiliary_losses_join_the_gradient_as_means(microbatches):
    model = Scale(
        lambda w, batch, rng: {"aux": tm.AuxLosses.from_model_output({"a": w / 2, "b": 0.5})},
        normalizer=lambda batch: 4,
    )
    trainer = sgd(model, 1.0, num_microbatches=microbatches)
    batch = batch_of(1, 2, 3, 4)
    first = run(trainer, batch)
    assert (first["loss"], first["aux"], first["aux/a_loss"], gradient(trainer)) == (2.5, 1, 0.5, 3)
    later = run(trainer, batch, batch, batch)
    assert later["aux/b_loss"] == 0.5
    assert later["timing/steps_per_second"] * later["timing/seconds"] == pytest.approx(3)


def test_auxiliary_losses_of_stacked_layers_are_refused():
    terms = jnp.array([1.0, 2.0, 3.0])
    assert tm.AuxLosses.from_model_output(list(terms)).compute()[0] == 6
    with pytest.raises(ValueError, match=r"shape \(3,\).*`.sum\(\)` over layers"):
        tm.AuxLosses.from_model_output(terms)
    model = Scale(lambda w, batch, rng: {"aux": jax.vmap(tm.AuxLosses.from_model_output)(terms)})
    with pytest.raises(ValueError, match="`AuxLosses` that `scan` or `vmap` has stacked"):
        sgd(model).initialize(batch_of(1))


@pytest.mark.slow
def test_each_microbatch_and_step_has_its_own_dropout_key_and_a_rerun_the_same():
    def masks(w, batch, rng):
        bits = jax.random.bernoulli(rng, 0.5, (20,)) @ 2.0 ** jnp.arange(20)
        return {"low": tm.Min(bits), "high": tm.Max(bits)}

    def drawn(seed):
        trainer = sgd(Scale(masks), num_microbatches=2, seed=seed)
        steps = [run(trainer, batch_of(1, 1)) for _ in range(2)]
        return [logged[tag] for logged in steps for tag in ("low", "high")]

    first = drawn(0)
    assert first == drawn(0)
    assert len({*first, *drawn(1)}) == 8


def test_mutable_state_is_carried_through_microbatches_and_steps():
    class Largest(Scale):
        def get_initial_variables(self, *args):
            return {**super().get_initial_variables(*args), "stats": {"max": jnp.zeros(())}}

        def loss_fn(self, params, batch, rng, state):
            largest = jnp.maximum(state["stats"]["max"], batch["x"].max())
            return params["w"], ({}, {"stats": {"max": largest}})

    trainer = sgd(Largest(), num_microbatches=2)
    run(trainer, batch_of(9, 2), batch_of(1, 1))
    assert trainer.train_state.flax_mutables["stats"]["max"] == 9


@pytest.mark.slow
def test_microbatches_need_less_memory():
    def temporary_bytes(microbatches):
        trainer = sgd(toy.Regression(width=512), num_microbatches=microbatches)
        trainer.step({"x": np.ones((2048, 4), np.float32)})
        (compiled,) = trainer.compiled.programs.values()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8) < temporary_bytes(1) / 4


@pytest.mark.parametrize("shape", [(4, 1), (2, 2), (1, 4)])
def test_examples_count_once_on_any_mesh(shape):
    logged = run(sgd(Scale(toy.mean_and_count), partitioner=mesh(*shape)), batch_of(1, 1, 3, 3))
    assert (logged["count"], logged["mean"], logged["timing/seqs"]) == (4, 2, 4)
    assert logged["timing/seqs_per_second_per_core"] * 4 == logged["timing/seqs_per_second"]


def test_bfloat16_gradients_add_in_float32():
    class Half(Scale):
        def get_initial_variables(self, *args):
            return {"params": {"w": jnp.ones((), jnp.bfloat16)}}

    computer = tm.WeightMetricsComputer()
    trainer = sgd(Half(), num_microbatches=512, weight_metrics_computer=computer)
    assert run(trainer, batch_of(*[1] * 512))["weight_gradient_norm"] == 512  # Not 256.


def test_foreign_metrics_across_microbatches():
    def metrics(w, batch, rng):
        x = batch["x"]
        return {
            "half": clu.metrics.Average.from_model_output(x.astype(jnp.bfloat16)),
            "last": clu.metrics.LastValue.from_model_output(x),
            "mse": metrax.MSE.from_model_output(x, jnp.zeros_like(x)),
            "named": clu.metrics.Average.from_output("x").from_model_output(x=x),
        }

    logged = run(sgd(Scale(metrics), num_microbatches=512), batch_of(*[1, 3] * 256))
    assert [logged[tag] for tag in ("half", "last", "mse", "named")] == [2, 2, 5, 2]


def test_a_collection_as_the_metrics_and_a_loss_metric_of_the_models_own():
    cls = clu.metrics.Collection.create(loss=tm.Average.from_output("x"))
    model = Scale(lambda w, batch, rng: cls.single_from_model_output(**batch))
    assert run(sgd(model, num_microbatches=2), batch_of(1, 3))["loss"] == 2


@pytest.mark.parametrize("make", [optax.adamw, optax.adafactor])
@pytest.mark.slow
def test_steps_equal_plain_optax_on_the_full_batch(make):
    model, schedule = toy.Regression(), optax.linear_schedule(0.1, 0.0, 4)
    options = {"learning_rate": schedule, "max_grad_norm": 1.0, "num_microbatches": 2}
    trainer = tm.Trainer(model, optimizer=make, partitioner=mesh(2, 2), **options)
    data = toy.RandomBatches()
    batches = [next(data) for _ in range(3)]
    trainer.initialize(batches[0])
    params = jax.device_get(trainer.train_state.params)
    logged = run(trainer, *batches)

    optimizer = optax.chain(optax.clip_by_global_norm(1.0), make(schedule))
    state, stats = optimizer.init(params), {"stats": {"largest": 0.0}}
    for batch in batches:
        grads = jax.grad(lambda p, b=batch: model.loss_fn(p, b, None, stats)[0] / 8)(params)
        updates, state = optimizer.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    for name, value in trainer.train_state.params.items():
        np.testing.assert_allclose(value, params[name], atol=2e-6)
    assert (logged["learning_rate"], logged["learning_rate/current"]) == pytest.approx(
        (0.075, 0.05)
    )


def test_weight_statistics_match_numpy_and_are_finite_for_zero_weights():
    class Linear:
        def get_initial_variables(self, *args):
            return {"params": {"layer": {"w": jnp.array([0.0, -2.0])}}}

        def loss_fn(self, params, batch, rng):
            return (batch["x"] @ params["layer"]["w"]).sum(), {}

    trainer = sgd(Linear(), 1.0, weight_metrics_computer=tm.WeightMetricsComputer())
    logged = run(trainer, {"x": np.array([[3.0, 4.0]])})
    expected = {
        "weight_gradient_norm": 5,
        "weight_rms/layer/w": np.sqrt(45 / 2),
        "weight_max/layer/w": 6,
        "weight_gradient_rms/layer/w": np.sqrt(25 / 2),
        "weight_update_rms/layer/w": np.sqrt(25 / 2),
        "weight_update_divided_by_weight_rms/layer/w": np.sqrt(4 / 2),
    }
    assert {k: v for k, v in logged.items() if k.startswith("weight_")} == pytest.approx(expected)


@pytest.mark.parametrize("microbatches", [1, 2])
@pytest.mark.slow
def test_flops_of_products_convolutions_and_loops(microbatches):
    class Network:
        def get_initial_variables(self, *args):
            return {"params": {"w": jnp.ones((5, 5)), "kernel": jnp.ones((2, 1, 3))}}

        def loss_fn(self, params, batch, rng):
            layer = jax.checkpoint(lambda x, _: (x @ params["w"], None))
            x, _ = jax.lax.scan(layer, batch["x"], length=7)
            return jax.lax.conv(x[:, None], params["kernel"], (1,), "VALID").sum(), {}

    trainer = sgd(Network(), num_microbatches=microbatches, peak_flops=1e3)
    logged = run(trainer, {"x": np.ones((4, 5))})
    assert logged["total/model_flops"] == 3 * 2 * 4 * (7 * 5 * 5 + 2 * 3 * 3)
    rate = logged["timing/model_flops_per_second"]
    assert logged["timing/model_flops_utilization"] == pytest.approx(rate / 1e3)


@pytest.mark.slow
def test_linen_with_batch_norm_and_its_own_sharding_constraints():
    class Network(nn.Module):
        @nn.compact
        def __call__(self, x):
            init = nn.with_logical_partitioning(nn.initializers.normal(), ("embed", "mlp"))
            x = nn.with_logical_constraint(nn.Dense(8, kernel_init=init)(x), ("batch", "mlp"))
            return nn.BatchNorm(use_running_average=False)(x + 1)

    class Model:
        def get_initial_variables(self, rng, input_shapes, input_types):
            return Network().init(rng, jnp.zeros(input_shapes["x"], input_types["x"]))

        def loss_fn(self, params, batch, rng, state):
            y, state = Network().apply({"params": params, **state}, batch["x"], mutable=list(state))
            return y.sum(), ({}, state)

    trainer = sgd(Model(), partitioner=mesh(2, 2), num_microbatches=2)
    run(trainer, {"x": np.zeros((8, 4))})
    state = trainer.train_state
    assert state.params["Dense_0"]["kernel"].addressable_shards[0].data.shape == (4, 4)
    mean = state.flax_mutables["batch_stats"]["BatchNorm_0"]["mean"]
    np.testing.assert_allclose(mean, 1 - 0.99**2, rtol=1e-5)


@pytest.mark.slow
def test_an_nnx_model_trains_saves_and_starts_another_run(tmp_path):
    from t5x_metrics import models

    class Model:
        graph = nnx.graphdef(nnx.Linear(4, 1, rngs=nnx.Rngs(0)))

        def get_initial_variables(self, rng, *args):
            return {"params": nnx.state(nnx.Linear(4, 1, rngs=nnx.Rngs(rng)))}

        def loss_fn(self, params, batch, rng):
            return (nnx.merge(self.graph, params)(batch["x"]) ** 2).sum(), {}

    options = {"model_dir": tmp_path, "writers": [], "stats_period": 1}
    first = tm.train(sgd(Model(), 0.05), toy.RandomBatches(), 1, **options)
    last = tm.train(sgd(Model(), 0.05), toy.RandomBatches(), 20, **options)
    assert last.metrics["train"]["loss"].value < first.metrics["train"]["loss"].value / 100
    other = sgd(Model())
    other.initialize(next(toy.RandomBatches()), models.load_variables(tmp_path))
    jax.tree.map(np.testing.assert_array_equal, other.train_state.params, last.train_state.params)


def test_the_step_donates_its_state_but_not_the_initial_variables():
    trainer, given = sgd(Scale(), 1.0), {"params": {"w": jnp.float32(5)}}
    trainer.initialize(batch_of(1), given)
    before = trainer.train_state
    trainer.step(batch_of(1))
    assert before.params["w"].is_deleted()
    assert (given["params"]["w"], trainer.train_state.params["w"]) == (5, 4)
