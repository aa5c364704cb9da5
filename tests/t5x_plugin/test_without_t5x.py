"""Models that normalise their loss as T5X's do, and checkpoints in its formats."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import t5x_metrics as tm
from t5x_metrics import models
from t5x_metrics._src.interop.t5x.models import SummingModel
from tests import toy
from tests.models.test_t5 import V1_0, V1_1, params_of
from tests.t5x_plugin.checkpoints import save_legacy, save_orbax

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


def test_divisions_by_row_or_in_auxiliary_losses_are_not_refused():
    class PerRow(toy.Scale):
        def loss_fn(self, params, batch, rng):
            weights, losses = batch["decoder_loss_weights"], params["w"] * batch["x"]
            aux = tm.AuxLosses.from_model_output(losses.sum() / weights.sum())
            return (losses.sum(axis=1) / weights.sum(axis=1)).sum(), {"aux": aux}

    assert toy.run(toy.sgd(PerRow(), num_microbatches=2), BATCH)["loss"] == 10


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
