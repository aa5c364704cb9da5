import dataclasses

import clu.metrics
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from t5x_metrics import metrics as m


@pytest.mark.parametrize(
    ("cls", "fields"),
    [
        (m.Sum, ["total"]),
        (m.Step, ["steps"]),
        (m.AveragePerStep, ["steps", "total"]),
        (m.Time, ["duration"]),
        (m.TimeRate, ["duration", "numerator"]),
        (m.StepsPerTime, ["duration", "steps"]),
    ],
)
def test_fields_are_t5xs_and_frozen(cls, fields):
    metric = cls(*range(1, len(fields) + 1))
    assert [field.name for field in dataclasses.fields(cls)] == fields
    assert isinstance(metric, clu.metrics.Metric)
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(metric, fields[0], 0)


@pytest.mark.parametrize(
    ("values", "options", "total"),
    [
        (2.0, {}, 2),
        ([[1, 2], [3, 4]], {"unknown": 1}, 10),
        ([1, 100], {"mask": [1, 0]}, 1),
        ([1, 100], {"weights": [0.5, 0.25]}, 25.5),
        (np.array([True, True, False]), {}, 2),
        (np.full(300, 100, np.int8), {}, 30_000),
        (np.full(3, 2**30), {}, 3 * 2**30),
        (2**40, {}, 2**40),
    ],
)
def test_sum(values, options, total):
    assert float(m.Sum.from_model_output(values, **options).compute()) == total


@pytest.mark.parametrize(
    ("metric", "remedy"),
    [
        (m.Step(steps=None), "replace_steps"),
        (m.AveragePerStep(), "total"),
        (m.AveragePerStep.from_model_output(1, steps=None), "replace_steps"),
        (m.Time(), "replace_duration"),
        (m.TimeRate(numerator=1), "replace_duration"),
        (m.StepsPerTime(), "replace_duration"),
    ],
)
def test_compute_names_the_remedy(metric, remedy):
    with pytest.raises(ValueError, match=remedy):
        metric.compute()


def test_merges():
    assert m.AveragePerStep(2, 3.0).merge(m.AveragePerStep(1, 3.0)).compute() == 2
    assert m.Time(1.0).merge(m.Time(5.0)).compute() == 1
    assert m.StepsPerTime(steps=2).merge(m.StepsPerTime()).replace_duration(2).compute() == 1.5
    with pytest.raises(ValueError, match="Merge first"):
        m.TimeRate(numerator=1).merge(m.TimeRate(1.0, 1))
    with pytest.raises(ValueError, match=r"`Sum.total`.*\(2,\) and \(3,\)"):
        m.Sum(np.ones(2)).merge(m.Sum(np.ones(3)))


def test_counts_and_numerators_do_not_wrap_under_plain_merge():
    rate, mean = m.TimeRate.from_model_output(jnp.int32(2**30)), m.Average.from_model_output([2.5])
    for _ in range(33):
        rate, mean = rate.merge(rate), mean.merge(mean)
    assert rate.replace_duration(2.0**33).compute() == 2**30
    assert mean.compute() == 2.5


def test_a_rate_keeps_its_shape_and_takes_sharded_arrays():
    sharding = NamedSharding(jax.sharding.Mesh(jax.devices(), "x"), PartitionSpec("x"))
    for numerator in (np.arange(4), jax.device_put(np.arange(4), sharding)):
        rate = m.TimeRate.from_model_output(numerator).replace_duration(2.0)
        np.testing.assert_array_equal(rate.compute(), [0, 0.5, 1, 1.5])


@pytest.mark.parametrize("numerator", [lambda x: x, lambda x: 3.0], ids=["traced", "constant"])
def test_a_duration_cannot_be_set_in_compiled_code(numerator):
    with pytest.raises(ValueError, match="compiled function"):
        jax.jit(lambda x: m.TimeRate(numerator=numerator(x)).replace_duration(1.0))(1.0)


@flax.struct.dataclass
class Wrapper(clu.metrics.Metric):
    inner: m.AveragePerStep
    rate: m.TimeRate
    label: str = flax.struct.field(pytree_node=False, default="kept")


def test_shapes_become_zeros_through_nested_metrics():
    def build():
        return Wrapper(m.AveragePerStep(total=jnp.ones(2, jnp.bfloat16)), m.TimeRate(numerator=1))

    zeros = m.shape_obj_to_defined_obj(jax.eval_shape(build))
    assert (zeros.label, zeros.rate.duration) == ("kept", None)
    assert zeros.inner.total.dtype == jnp.bfloat16
    assert zeros.inner.total.tolist() == [0, 0]


def test_setters_reach_foreign_nested_and_collected_metrics():
    @flax.struct.dataclass
    class Foreign(clu.metrics.Metric):
        steps: int = 1

        def replace_steps(self, steps):
            return Foreign(steps)

    nested = Wrapper(m.AveragePerStep(total=1.0), m.TimeRate(numerator=1.0))
    collection = clu.metrics.Collection.create_collection(rate=m.StepsPerTime())
    tree = [Foreign(), nested, collection, m.Sum(3), "text"]
    tree = m.set_time_metrics_duration(m.set_step_metrics_num_steps(tree, 8), 2.0)
    assert (tree[0].steps, tree[1].inner.steps, tree[1].rate.duration) == (8, 8, 2.0)
    assert tree[2].compute() == {"rate": 4}
    assert tree[3:] == [m.Sum(3), "text"]


def test_a_decorated_subclass_keeps_its_class_and_merges_its_fields():
    @flax.struct.dataclass
    class SumAndCalls(m.Sum):
        calls: int = 1

    assert jax.jit(lambda a: a.merge(a))(SumAndCalls(2)) == SumAndCalls(4, 2)
