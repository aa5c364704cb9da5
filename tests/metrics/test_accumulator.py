import functools

import clu.metrics
import flax.struct
import jax
import jax.numpy as jnp
import metrax
import numpy as np
import pytest
import sklearn.metrics
from hypothesis import given
from hypothesis import strategies as st

import t5x_metrics as tm
from tests.slow import assert_does_not_wait

pytestmark = pytest.mark.usefixtures("optimised")


def total_of(steps):
    return functools.reduce(tm.Accumulator.add, steps, tm.Accumulator.create(steps[0]))


def scan(metrics_at, inputs):
    empty = tm.Accumulator.create(jax.eval_shape(metrics_at, inputs[0]))
    return jax.lax.scan(lambda acc, x: (acc.add(metrics_at(x)), None), empty, inputs)[0]


@flax.struct.dataclass
class ForeignSum(clu.metrics.Metric):
    total: jax.Array

    def merge(self, other):
        return type(self)(self.total + other.total)

    def compute(self):
        return jnp.array(self.total)


@pytest.mark.parametrize("average", [tm.Average, clu.metrics.Average])
def test_a_count_past_32_bits(average):
    def metrics(losses):
        tokens = tm.TimeRate.from_model_output(losses.size)
        return {"loss": average.from_model_output(losses), "rate": tokens}

    step = jax.jit(metrics)(jnp.full(2**22, 2.5))
    values = scan(lambda _: step, np.arange(600)).compute(duration=600)
    assert values == {"loss": 2.5, "rate": 2**22}


@pytest.mark.parametrize("average", [tm.Average, clu.metrics.Average])
def test_bfloat16_losses(average):
    assert scan(average.from_model_output, jnp.full(1000, 2.5, jnp.bfloat16)).compute() == 2.5


def test_a_million_steps():
    values = np.random.default_rng(0).normal(1000, 0.5, 10**6).astype(np.float32)

    def metrics(x):
        return {
            "constant": tm.Average.from_model_output(2.3),
            "clu": clu.metrics.Average.from_model_output(x),
            "std": tm.Std.from_model_output(x),
        }

    result = scan(metrics, values).compute()
    assert result["constant"] == pytest.approx(2.3, rel=1e-7)
    assert result["clu"] == pytest.approx(values.mean(dtype=np.float64), rel=1e-9)
    assert result["std"] == pytest.approx(values.std(dtype=np.float64), rel=1e-6)


@pytest.mark.parametrize("start", [2**24, float(2**24)])
def test_small_adds_to_a_large_sum(start):
    steps = [tm.Sum.from_model_output(x) for x in [start] + [1] * 10]
    assert total_of(steps).compute() == 16_777_226


@pytest.mark.parametrize("cls", [tm.Sum, ForeignSum])
def test_an_int32_sum_does_not_wrap(cls):
    value = total_of([cls(jnp.int32(2**30))] * 3).compute()
    assert value == 3_221_225_472
    assert value.dtype == np.int64


@given(
    st.lists(
        st.integers(-(2**59), 2**59) | st.integers(-(2**31), 2**31 - 1), min_size=1, max_size=8
    )
)
def test_integers_are_exact(values):
    assert total_of([tm.Sum(value) for value in values]).compute() == sum(values)


def test_integers_of_every_width_and_shape():
    step = {
        "unsigned": tm.Sum(jnp.uint32(2**32 - 1)),
        "small": tm.Sum(jnp.int8(-128)),
        "vector": tm.Sum(jnp.array([2**31 - 1, -(2**31)])),
    }
    values = total_of([step] * 5).compute()
    assert (values["unsigned"], values["small"]) == (5 * (2**32 - 1), -640)
    assert values["vector"].tolist() == [5 * (2**31 - 1), -5 * 2**31]


def test_integers_stay_exact_in_an_accumulator_made_from_empty():
    acc = tm.Accumulator.create(tm.Sum.empty())
    for value in (2**31 - 1, 2**31 - 1, -3):
        acc = acc.add(tm.Sum(jnp.int32(value)))
    assert acc.compute() == 2**32 - 5


@pytest.mark.parametrize(
    "merge",
    [jnp.add, lambda a, b: b + a, lambda a, b: sum([a, b]), jax.jit(lambda a, b: a + b)],
    ids=["jnp.add", "swapped", "sum", "jit"],
)
def test_each_way_to_write_an_addition_is_exact(merge):
    class Count(tm.Metric):
        total: jax.Array = tm.merged_by(merge, 0)

        def compute(self):
            return self.total

    assert total_of([Count(jnp.int32(2**30))] * 5).compute() == 5 * 2**30


@pytest.mark.parametrize(
    ("merge", "expected"),
    [(lambda a, b: a + b + 1, 8), (lambda a, b: a + a, 4), (lambda a, b: a + 2 * b, 11)],
)
def test_what_only_resembles_an_addition_keeps_its_own_merge(merge, expected):
    class Odd(tm.Metric):
        total: jax.Array = tm.merged_by(merge, 0)

        def compute(self):
            return self.total

    assert total_of([Odd(jnp.float32(x)) for x in (1, 2, 3)]).compute() == expected


def test_a_merge_that_reads_its_own_sums():
    @flax.struct.dataclass
    class RunningMean(clu.metrics.Metric):
        count: jax.Array
        mean: jax.Array

        def merge(self, other):
            count = self.count + other.count
            return RunningMean(count, self.mean + (other.mean - self.mean) * other.count / count)

        def compute(self):
            return self.count, self.mean

    steps = [RunningMean(jnp.int32(2**29), jnp.float32(x)) for x in (1, 2, 6)]
    assert total_of(steps).compute() == (3 * 2**29, pytest.approx(3))


def test_other_merges_start_from_the_first_value():
    def metrics(x):
        return [cls.from_model_output(x) for cls in (tm.Min, tm.LastValue)] + [tm.Max(-x)]

    assert scan(metrics, jnp.array([3.0, 2.0, 5.0])).compute() == [2, 5, -2]


def test_before_any_step_only_sums_have_a_value():
    acc = tm.Accumulator.create([tm.Sum(1.0), tm.Min(1.0), tm.Average.empty()])
    np.testing.assert_array_equal(acc.compute(), [0, np.nan, np.nan])


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan])
def test_a_non_finite_value_shows_and_stays_in_its_own_metric(bad):
    values = total_of([[tm.Sum(x), tm.Sum(1.0)] for x in (1.0, bad, 1.0)]).compute()
    np.testing.assert_array_equal(values, [bad, 3])


def test_steps_and_durations_are_set_from_outside():
    microbatch = {
        "per_step": tm.AveragePerStep.from_model_output(1.0),
        "steps": tm.StepsPerTime.from_model_output(),
        "seconds": tm.Time(),
    }
    step = {key: metric.merge(metric) for key, metric in microbatch.items()}
    acc = total_of([step] * 3)
    assert acc.compute(duration=6) == {"per_step": 2, "steps": 0.5, "seconds": 6}
    assert acc.compute(num_steps=6, duration=6)["per_step"] == 1
    with pytest.raises(ValueError, match=r"'seconds'.*`duration`"):
        acc.compute()


@pytest.mark.slow
def test_it_is_a_few_donatable_arrays_however_many_metrics():
    def metrics(x):
        kinds = (tm.Average, tm.Max, clu.metrics.Average)
        return {str(i): kinds[i % 3].from_model_output(x) for i in range(90)}

    acc = tm.Accumulator.create(jax.eval_shape(metrics, jnp.ones(2)))
    assert len(jax.tree.leaves(acc)) == 4
    step = jax.jit(lambda acc, x: acc.add(metrics(x)), donate_argnums=0)
    new = step(acc, jnp.array([1.0, 3.0]))
    assert all(leaf.is_deleted() for leaf in jax.tree.leaves(acc))
    assert list(new.compute().values()).count(2) == 60


def test_a_collection_built_anew_on_each_step():
    def metrics(x):
        mean = tm.Average.from_fun(lambda x: x).from_model_output(x=x)
        return {"inner": clu.metrics.Collection.create_collection(mean=mean)}

    assert total_of([metrics(1.0), metrics(2.0)]).compute() == {"inner": {"mean": 1.5}}


def test_with_64_bits_enabled():
    with jax.enable_x64(True):
        step = [tm.Sum(jnp.int64(2**60 + 1)), tm.Sum(jnp.float64(0.1)), tm.Min(jnp.float32(2))]
        assert total_of([step] * 3).compute() == [3 * 2**60 + 3, pytest.approx(0.3, rel=1e-15), 2]


@pytest.mark.slow
def test_metrax_and_clu_metrics():
    rng = np.random.default_rng(0)
    scores, labels = rng.uniform(size=(5, 8)), rng.integers(2, size=(5, 8))

    def metrics(p, y):
        p, y = jnp.asarray(p), jnp.asarray(y)
        return {
            "mse": metrax.MSE.from_model_output(p, y),
            "precision": metrax.Precision.from_model_output(p, y),
            "r2": metrax.RSQUARED.from_model_output(p, y),
            "accuracy": clu.metrics.Accuracy.from_model_output(
                logits=jnp.stack([1 - p, p], -1), labels=y
            ),
            "last": clu.metrics.LastValue.from_model_output(p),
        }

    with jax.numpy_dtype_promotion("standard"):
        values = total_of(list(map(metrics, scores, labels))).compute()
    p, y = scores.ravel(), labels.ravel()
    assert values == pytest.approx(
        {
            "mse": sklearn.metrics.mean_squared_error(y, p),
            "precision": sklearn.metrics.precision_score(y, p >= 0.5),
            "r2": sklearn.metrics.r2_score(y, p),
            "accuracy": sklearn.metrics.accuracy_score(y, p > 0.5),
            "last": scores[-1].mean(),
        },
        rel=1e-5,
    )


def test_a_compute_that_needs_jax_arrays():
    class WithoutFirst(tm.Sum):
        def compute(self):
            return self.total.at[0].set(0)

    assert total_of([WithoutFirst(jnp.full(2, 2**30))] * 3).compute().tolist() == [0, 3 * 2**30]


@pytest.mark.slow
def test_compute_does_not_queue_behind_other_device_work():
    classes = (tm.Sum, tm.Average, tm.Std, tm.Max, tm.Histogram, tm.LastValue, tm.Perplexity)
    acc = total_of([[cls.from_model_output(2.0) for cls in (*classes, tm.TimeRate)]])
    jax.block_until_ready(acc)
    assert_does_not_wait(lambda _: acc.compute_values(duration=1.0))


class Undecorated(clu.metrics.Metric):
    pass


@pytest.mark.parametrize(
    ("metric", "message"),
    [
        (1.5, "not a metric"),
        (Undecorated(), "flax.struct.dataclass"),
        (tm.Sum("text"), "no number"),
        (clu.metrics.CollectingMetric({"x": (np.ones(2),)}), "cannot be compiled"),
        (tm.TimeRate(duration=1.0, numerator=1.0), "duration is set"),
    ],
)
def test_what_cannot_be_accumulated_is_named(metric, message):
    with pytest.raises((TypeError, ValueError), match=f"'head/bad'.*{message}"):
        tm.Accumulator.create({"good": tm.Sum(1), "head": {"bad": metric}})


@pytest.mark.parametrize(
    ("metrics", "message"),
    [
        ({}, "'a'.*absent now"),
        ({"a": tm.Sum(1), "b": tm.Sum(1)}, "'b' was absent"),
        ({"a": tm.Max(1)}, "'a' was.*Sum.*Max"),
        ({"a": tm.Sum(np.ones(2, int))}, r"'a' has state of shape \(2,\)"),
        ({"a": tm.Sum(1.5)}, "'a' holds floats"),
    ],
)
def test_a_tree_that_differs_is_named(metrics, message):
    with pytest.raises(ValueError, match=message):
        tm.Accumulator.create({"a": tm.Sum(1)}).add(metrics)


def test_values_for_writers_are_flat():
    step = {
        "aux": tm.AuxLosses.from_model_output({"l2": 0.5}),
        "vector": tm.Sum(np.array([1, 2])),
        "by": tm.by_group(tm.Max, ["x"]).from_model_output([3.0], groups=[0]),
    }
    values = {tag: v.value for tag, v in total_of([step]).compute_values().items()}
    assert values == {"aux": 0.5, "aux/l2_loss": 0.5, "vector/0": 1, "vector/1": 2, "by/x": 3}
    with pytest.raises(ValueError, match="Two metrics would be logged as 'a/b'"):
        total_of([{"a/b": tm.Sum(1), "a": {"b": tm.Sum(1)}}]).compute_values()
