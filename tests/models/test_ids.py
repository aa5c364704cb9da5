"""Ids outside the vocabulary are ignored or give NaN, and never stand for another token."""

import flax.linen as nn
import jax
import numpy as np
import pytest
import scipy.special

from t5x_metrics import models
from t5x_metrics._src.models.loss import cross_entropy

MODEL = models.T5Model(models.T5Config(128, 8, 1, 4, 8, num_encoder_layers=1, num_decoder_layers=1))
CLEAN = {
    "encoder_input_tokens": [5, 1, 0],
    "decoder_input_tokens": [0, 7, 9, 1, 0],
    "decoder_target_tokens": [7, 9, 1, 0, 0],
}


@pytest.fixture(scope="module")
def measure():
    params = nn.unbox(jax.jit(MODEL.get_initial_variables)(jax.random.key(0)))["params"]

    @jax.jit
    def compiled(batch):
        loss, metrics = MODEL.loss_fn(params, batch, None)
        values = {"loss": loss, "tokens": MODEL.loss_normalizer(batch)}
        values["score"] = MODEL.score_batch(params, batch)[0]
        sums = {name: metric for name, metric in metrics.items() if "stderr" not in name}
        return values | {name: metric.total for name, metric in sums.items()}

    def run(**changes):
        batch = {name: np.array([row]) for name, row in (CLEAN | changes).items()}
        return {name: float(value) for name, value in compiled(batch).items()}

    return run


@pytest.mark.slow
@pytest.mark.parametrize("ignored", [-100, -1, -1000])
def test_negative_ids_are_padding(measure, ignored):
    expected = measure()
    assert expected["tokens"] == 3
    assert expected["loss"] == pytest.approx(-expected["score"])
    marked = {
        "encoder_input_tokens": [5, 1, ignored],
        "decoder_input_tokens": [0, 7, 9, 1, ignored],
        "decoder_target_tokens": [7, 9, 1, ignored, ignored],
    }
    assert measure(**marked) == expected
    assert measure(**marked, decoder_loss_weights=[1] * 5) == pytest.approx(expected)
    assert measure(decoder_input_tokens=[ignored, 7, 9, 1, 0]) == expected


@pytest.mark.slow
def test_an_id_that_is_too_large_gives_nan_where_it_counts(measure):
    for name, row in CLEAN.items():
        values = measure(**{name: [row[0], 128, *row[2:]]})
        assert np.isnan([values["loss"], values["score"]]).all()
    unweighted = measure(
        decoder_target_tokens=[7, 9, 1, 128, 0], decoder_loss_weights=[1, 1, 1, 0, 0]
    )
    assert unweighted["score"] == pytest.approx(measure()["score"])


def test_cross_entropy_does_not_count_from_the_end():
    logits = np.array([[1.0, 2.0, 4.0]] * 2)
    losses, _ = cross_entropy(logits, np.array([2, -1]))
    np.testing.assert_allclose(losses, [-scipy.special.log_softmax(logits[0])[2], np.nan], 1e-5)
