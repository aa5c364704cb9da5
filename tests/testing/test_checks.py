import clu.metrics
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import t5x_metrics as tm
from t5x_metrics.testing import check_metric, check_microbatching
from tests import toy


class MeanOfMeans(tm.Average):
    @classmethod
    def from_model_output(cls, values, mask=None, **_):
        return cls(tm.Average.from_model_output(values, mask).compute(), jnp.float32(1))


class MinFromZero(tm.Min):
    @classmethod
    def empty(cls):
        return cls(jnp.float32(0))


class MultipliesByTheMask(tm.Sum):
    @classmethod
    def from_model_output(cls, values, mask=None, **_):
        return cls((values if mask is None else values * mask.astype(float)).sum())


class IgnoresTheMask(tm.Sum):
    @classmethod
    def from_model_output(cls, values, **_):
        return cls((values > 1).sum())


class IgnoresWeights(tm.Average):
    @classmethod
    def from_model_output(cls, values, mask=None, weights=None, **_):
        return super().from_model_output(values, mask)


class NeedsNumpy(tm.Sum):
    @classmethod
    def from_model_output(cls, values, mask=None, **_):
        return super().from_model_output(np.asarray(values), mask)


class MergesInPython(tm.Max):
    def merge(self, other):
        return self if self.value > other.value else other


class ChangesType(tm.Sum):
    @classmethod
    def from_model_output(cls, values, mask=None, **_):
        return super().from_model_output(values > 1, mask)

    def merge(self, other):
        return ChangesType(1.0 * self.total + other.total)


class LoopsFromAConstant(tm.Sum):
    @classmethod
    def from_model_output(cls, values, mask=None, **_):
        values, _ = tm.weigh(values, mask)
        return cls(jax.lax.scan(lambda total, x: (total + x, None), jnp.float32(0), values)[0])


class CallsTheHost(tm.Sum):
    @classmethod
    def from_model_output(cls, values, mask=None, **_):
        values, _ = tm.weigh(values, mask)
        return cls(jax.pure_callback(np.sum, jax.ShapeDtypeStruct((), jnp.float32), values))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("cls", "message"),
    [
        (MeanOfMeans, "batches of 1 and 11 examples gives"),
        (MinFromZero, r"`empty\(\).merge\(metric\)` gives 0"),
        (MultipliesByTheMask, "masking NaNs out gives nan"),
        (IgnoresTheMask, "a mask gives"),
        (IgnoresWeights, "a weight of 2 gives"),
        (NeedsNumpy, "`jax.jit` raises"),
        (MergesInPython, "the Accumulator raises"),
        (ChangesType, "a microbatch loop raises"),
        (LoopsFromAConstant, "`jax.shard_map` raises"),
        (CallsTheHost, "stacking by `jax.vmap` raises"),
    ],
)
def test_check_metric_catches(cls, message):
    with pytest.raises(AssertionError, match=message):
        check_metric(cls)


@pytest.mark.slow
def test_check_metric_accepts_clus_average_and_a_sample_with_its_own_mask():
    check_metric(clu.metrics.Average)
    values = np.arange(12.0).reshape(6, 2)
    check_metric(tm.Std, values, mask=values != 3, weights=values[:, 0] + 1)
    with pytest.raises(ValueError, match="at least 4 examples"):
        check_metric(tm.Average, [1.0, 2.0])


@pytest.mark.slow
def test_check_metric_warns_of_a_compute_that_mixes_up_a_stack(caplog):
    class SumsEverything(tm.Sum):
        def compute(self):
            return self.total.sum()

    check_metric(tm.Sum)
    assert not caplog.text
    check_metric(SumsEverything)
    assert "SumsEverything.compute gives an array of shape () instead of (2,)" in caplog.text


BATCH = {"x": np.array([[8.0, 0.0], [2.0, 2.0]]), "mask": np.array([[1.0, 0.0], [1.0, 1.0]])}


@pytest.mark.slow
def test_check_microbatching_accepts_sums_with_a_normalizer():
    check_microbatching(toy.Scale(toy.mean_and_count, toy.real_tokens), BATCH)
    check_microbatching(toy.Regression(), next(toy.RandomBatches()))


def test_check_microbatching_catches_a_model_that_declares_what_it_is_not():
    class OwnMean(toy.Scale):
        loss_reduction = "sum"

        def loss_fn(self, params, batch, rng):
            return super().loss_fn(params, batch, rng)[0] / batch["mask"].sum(), {}

    with pytest.raises(AssertionError, match=r"loss is 10 instead of 4\n.*gradient has w = 10"):
        check_microbatching(OwnMean(), BATCH)


def test_check_microbatching_catches_a_metric_and_refuses_dropout():
    model = toy.Scale(lambda w, b, rng: {"m": MeanOfMeans.from_model_output(b["x"], b["mask"])})
    with pytest.raises(AssertionError, match="metrics have m = 5 instead of 4"):
        check_microbatching(model, BATCH)
    noisy = toy.Scale(lambda w, b, rng: {"m": tm.Sum(jax.random.uniform(rng))})
    with pytest.raises(ValueError, match="dropout off"):
        check_microbatching(noisy, BATCH)


@pytest.mark.slow
def test_a_gradient_that_is_only_rounding_is_no_failure():
    class Attention:  # The bias of its keys has no effect.
        def get_initial_variables(self, rng, input_shapes, input_types):
            return nn.MultiHeadAttention(2).init(rng, jnp.ones(input_shapes["x"]))

        def loss_fn(self, params, batch, rng):
            return (nn.MultiHeadAttention(2).apply({"params": params}, batch["x"]) ** 2).sum(), {}

    check_microbatching(Attention(), {"x": np.random.default_rng(0).normal(size=(8, 16, 8))}, [2])
