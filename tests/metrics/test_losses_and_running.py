import dataclasses

import clu.metrics
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import t5x_metrics as tm


@dataclasses.dataclass
class Losses:
    balance: float
    z_loss: float


@pytest.mark.parametrize(
    ("tree", "logs"),
    [
        (1.0, {"aux_loss": 1}),
        ([1.0, 2.0, None], {"aux_loss": 1, "aux_loss2": 2}),
        (Losses(1.0, 2.0), {"balance_loss": 1, "z_loss": 2}),
        ({"a": [1.0, 2.0], "b": {"a_loss": 3.0}}, {"a_loss": 1, "a_loss2": 2, "b/a_loss": 3}),
        ([{"a": 1.0}, {"b": tm.Named("a", 2.0)}], {"0/a_loss": 1, "1/a_loss": 2}),
        ({"key": tm.Named("given", {"inner": 1.0})}, {"given_loss": 1}),
        ({"a": (1.0, 2.0), "a_loss2": 3.0}, {"a_loss": 1, "a_loss2": 2, "a_loss2_loss": 3}),
        ({}, {}),
    ],
)
def test_names(tree, logs):
    assert tm.AuxLosses.as_logs(tree) == logs


def test_linen_and_nnx_collections():
    class Sower(nn.Module):
        def __call__(self):
            self.sow("losses", "balance", 1.0)
            self.sow("losses", "balance", 2.0)

    sown = nnx.State({"layers": {0: {"balance": nnx.Intermediate((jnp.ones(()), 2.0))}}})
    for tree, path in ((Sower().apply({}, mutable="losses")[1], "losses"), (sown, "layers/0")):
        logs = {f"{path}/balance_loss": 1, f"{path}/balance_loss2": 2}
        assert tm.AuxLosses.as_logs(tree) == logs


def test_the_total_is_differentiable_in_compiled_code():
    def total(w):
        return tm.AuxLosses.from_model_output([tm.Named("l2", w**2), 3 * w]).compute()[0]

    assert jax.jit(jax.grad(total))(2.0) == 7


def test_running_aux_losses_with_terms_that_come_and_go():
    running = tm.Running(tm.AuxLosses)
    running.update(aux_losses={"a": 1.0})
    assert running.compute() == (1, {"a_loss": 1})
    assert running(aux_losses={"a": 0.0, "b": 4.0}) == (4, {"a_loss": 0, "b_loss": 4})
    assert running.compute() == (4.5, {"a_loss": 0.5, "b_loss": 4})
    running.reset()
    assert running.compute() == (0, {})


def test_running_is_exact_and_takes_integers_then_floats():
    running = tm.Running(tm.Sum)
    for value in (2**30, 2**30, 2**30, 1, 0.5):
        running.update(value)
    assert running.compute() == 3 * 2**30 + 1.5


def test_running_time_step_and_collecting_metrics():
    rate, per_step = tm.Running(tm.TimeRate), tm.Running(tm.AveragePerStep)
    collected = tm.Running(clu.metrics.CollectingMetric.from_outputs(["x"]))
    for x in (1.0, 3.0):
        rate.update(numerator=x)
        per_step.update(values=x)
        collected.update(x=x)
    assert (rate.compute(duration=8), per_step.compute()) == (0.5, 2)
    np.testing.assert_array_equal(collected.compute()["x"], [1, 3])
    assert np.isnan(tm.Running(tm.Average).compute())
    with pytest.raises(TypeError, match="metric class"):
        tm.Running(tm.Sum(1))
