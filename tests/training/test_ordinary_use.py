"""Models and settings that are common elsewhere, and the tables that describe a run."""

import itertools
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu

import t5x_metrics as tm
from t5x_metrics import models, reports
from t5x_metrics._src.step.flops import known_peak_flops
from tests import toy
from tests.toy import Scale, batch_of, mesh, sgd

FOUR = batch_of(1, 1, 1, 1)


@pytest.mark.parametrize("axis", ["mlp", "model"])
def test_with_partitioning_takes_logical_and_mesh_axes(axis):
    init = nn.with_partitioning(nn.initializers.ones, (None, axis))
    layer = nn.Dense(8, kernel_init=init, use_bias=False)

    class Model:
        def get_initial_variables(self, rng, input_shapes, input_types):
            return layer.init(rng, jnp.zeros(input_shapes["x"]))

        def loss_fn(self, params, batch, rng):
            return layer.apply({"params": params}, batch["x"]).sum(), {}

    trainer = sgd(Model(), 1.0, partitioner=mesh(2, 2))
    assert toy.run(trainer, {"x": np.ones((2, 3))})["loss"] == 48
    shard = trainer.train_state.params["kernel"].addressable_shards[0].data
    np.testing.assert_array_equal(shard, np.full((3, 4), -1))


@pytest.mark.slow
def test_training_under_a_mesh_of_the_users_own(tmp_path):
    options = {"model_dir": tmp_path, "eval_batches": {"dev": [FOUR]}, "writers": []}
    own = jax.make_mesh((4,), ("x",))
    with jax.set_mesh(own):
        for steps in (1, 2):
            trainer = sgd(Scale(), 0.25, partitioner=mesh(2))
            result = tm.train(trainer, itertools.repeat(FOUR), steps, **options)
        assert toy.run(trainer, FOUR)["loss"] == -4
        assert trainer.evaluate([FOUR])["loss"].value == -8
        assert jax.sharding.get_mesh() == own
    assert result.metrics["training_eval/dev"]["loss"].value == -4


@pytest.mark.slow
def test_a_histogram_named_loss(tmp_path):
    model = Scale(lambda w, batch, rng: {"loss": tm.Histogram.from_model_output(batch["x"])})
    options = {"model_dir": tmp_path / "run", "eval_batches": {"dev": [FOUR]}}
    result = tm.train(sgd(model, 0.25), itertools.repeat(FOUR), 2, **options)
    assert result.train_state.params["w"] == -1
    reports.write_report([tmp_path / "run"], tmp_path / "report.html")


@pytest.mark.slow
def test_a_parameter_without_elements_is_saved_resumed_and_loaded(tmp_path):
    class Model(Scale):
        def get_initial_variables(self, *args):
            return {"params": {"w": jnp.ones(()), "prompt": {"none": jnp.ones((0, 3))}}}

    for steps in (1, 2):
        options = {"partitioner": mesh(2), "weight_metrics_computer": tm.WeightMetricsComputer()}
        trainer = tm.Trainer(Model(), learning_rate=0.25, **options)
        tm.train(trainer, itertools.repeat(FOUR), steps, model_dir=tmp_path, writers=[])
    params = models.load_variables(tmp_path)["params"]
    assert params["prompt"]["none"].shape == (0, 3)
    assert params["w"] == pytest.approx(0.5, abs=1e-3)


def peak_of(kind):
    return known_peak_flops(types.SimpleNamespace(device_kind=kind))


@pytest.mark.parametrize(
    ("kinds", "chip", "cores"),
    [
        (["TPU v2"], "v2", 1),
        (["TPU v4"], "v4", 2),
        (["TPU v4 lite"], "v4i", 1),
        (["TPU v5e", "TPU v5 lite"], "v5e", 1),
        (["TPU v5", "TPU v5p"], "v5p", 2),
        (["TPU v6e", "TPU v6 lite"], "v6e", 1),
        (["TPU7x"], "7x", 1),
    ],
)
def test_a_tpus_peak_is_the_one_that_jax_lists(kinds, chip, cores):
    of_core = tpu.get_tpu_info_for_chip(tpu.ChipVersion(chip), cores).bf16_ops_per_second
    for kind in kinds:
        assert peak_of(kind) == pytest.approx(cores * of_core, rel=0.005)


@pytest.mark.parametrize("kind", ["TPU v5x", "NVIDIA A100-SXM4-40GB MIG 3g.20gb", "NVIDIA H20"])
def test_an_unknown_chip_does_not_get_a_neighbours_peak(kind):
    assert peak_of(kind) is None
