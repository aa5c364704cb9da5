"""`all_reduce` gives every device the metrics of the whole batch."""

import re

import clu.metrics
import flax.struct
import jax
import jax.numpy as jnp
import metrax
import numpy as np
import pytest

import t5x_metrics as tm

RNG = np.random.default_rng(0)
BATCH = {
    "values": RNG.normal(3, size=16).astype(np.float32),
    "predictions": RNG.uniform(size=16).astype(np.float32),
    "labels": RNG.integers(2, size=16).astype(np.int32),
    "mask": np.arange(16) % 7 > 3,  # Uneven, with nothing on the first device.
}
KEPT = BATCH["values"][BATCH["mask"]].astype(np.float64)
Collection = clu.metrics.Collection.create(
    mean=clu.metrics.Average.from_output("values"), least=tm.Min.from_output("values")
)


class LogSumExp(tm.Metric):
    value: jax.Array = tm.merged_by(jnp.logaddexp, empty=-jnp.inf)

    def compute(self):
        return self.value


@pytest.fixture(autouse=True)
def no_silent_promotion():
    """Replaces the folder's fixture, since CLU and metrax mix dtypes."""


def on_four(function, in_specs=jax.P("data"), out_specs=jax.P()):  # noqa: B008
    mesh = jax.sharding.Mesh(jax.devices()[:4], ("data",))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs))


def under(transformation, function, batch):
    if transformation == "shard_map":
        return on_four(function)(batch)
    parts = jax.tree.map(lambda x: x.reshape(4, -1), batch)
    stacked = getattr(jax, transformation)(function, axis_name="data")(parts)
    return jax.tree.map(lambda x: np.asarray(x)[-1], stacked)


def measure(batch):
    values, mask = batch["values"], batch["mask"]
    scored = {"predictions": batch["predictions"], "labels": batch["labels"]}
    return {
        "max": tm.Max.from_model_output(values, mask),
        "std": tm.Std.from_model_output(values, mask),
        "count": tm.Sum.from_model_output(mask),
        "per step": tm.AveragePerStep.from_model_output(values, mask=mask),
        "last": tm.LastValue.from_model_output(values, mask),
        "own": LogSumExp(jax.nn.logsumexp(values, where=mask)),
        "clu last": clu.metrics.LastValue.from_model_output(values, mask),
        "collection": Collection.single_from_model_output(**batch),
        "metrax": [
            cls.from_model_output(**scored)
            for cls in (metrax.MSE, metrax.RSQUARED, metrax.Precision, metrax.AUCPR, metrax.AUCROC)
        ],
    }


def computed(tree):
    def is_leaf(node):
        return hasattr(node, "compute")

    return jax.tree.map(lambda m: m.compute(), jax.device_get(tree), is_leaf=is_leaf)


@pytest.fixture(scope="module")
def expected():
    return {
        "max": KEPT.max(),
        "std": KEPT.std(),
        "count": len(KEPT),
        "per step": KEPT.sum(),
        "last": KEPT.mean(),
        "own": np.logaddexp.reduce(KEPT),
        "clu last": KEPT.mean(),
        "collection": {"mean": KEPT.mean(), "least": KEPT.min()},
        "metrax": computed(jax.jit(measure)(BATCH)["metrax"]),
    }


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=2e-6), actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("transformation", ["shard_map", "pmap", "vmap"])
def test_anyones_metrics_and_their_accumulator(transformation, expected):
    def step(batch):
        own = measure(batch)
        return tm.all_reduce([own, tm.Accumulator.create(own).add(own)], "data")

    assert_close(computed(under(transformation, jax.jit(step), BATCH)), [expected, expected])


def test_the_number_of_collectives_does_not_grow():
    def collectives(copies):
        def step(batch):
            kinds = (tm.Average, tm.Max, clu.metrics.Average, tm.LastValue)
            tree = [cls.from_model_output(batch["values"]) for cls in kinds] * copies
            return tm.all_reduce([tree, tm.Accumulator.create(tree)], "data")

        jaxpr = str(jax.make_jaxpr(on_four(step))(BATCH))
        return sorted(re.findall(r"= (psum|pmax|pmin|all_gather|all_to_all|ppermute)", jaxpr))

    few = collectives(1)
    assert few == collectives(10)
    assert 2 <= len(few) <= 6


@pytest.mark.slow
def test_an_accumulator_stays_wide_and_counts_each_step_once(optimised):
    values = np.float32([2**24, 1, 0.1, -(2**24)])

    def run(value):
        step = {
            "tokens": tm.Sum(jnp.int32(2**31 - 1) - jax.lax.axis_index("data")),
            "sum": tm.Sum(value[0]),
            "per step": tm.AveragePerStep(total=value[0]),
        }
        first = tm.Accumulator.create(step).add(step)
        return tm.all_reduce(jax.lax.fori_loop(1, 1001, lambda _, a: a.add(step), first), "data")

    result, total = on_four(run)(values).compute(), values.astype(np.float64).sum()
    assert result["tokens"] == 1001 * (4 * (2**31 - 1) - 6)
    assert result["sum"] == pytest.approx(1001 * total, rel=1e-6)
    assert result["per step"] == pytest.approx(total, rel=1e-6)


def test_one_axis_of_two_leaves_the_rest_replicated():
    def step(by_row, by_cell):
        metrics = tm.Max(by_row.max()), tm.Max(by_cell.max()), tm.Sum(by_row.sum())
        row, cell, total = tm.all_reduce(metrics, "data")
        return row.value, cell.value[None], total.total, tm.all_reduce(metrics[1], axes).value

    axes = ("data", "model")
    mesh = jax.make_mesh((2, 2), axes)
    cells = jax.device_put(np.float32([[1, 4], [3, 2]]), jax.NamedSharding(mesh, jax.P(*axes)))
    rows = jax.device_put(np.float32([5, 6]), jax.NamedSharding(mesh, jax.P("data")))
    out_specs = jax.P(), jax.P("model"), jax.P(), jax.P()
    results = jax.jit(jax.shard_map(step, mesh=mesh, out_specs=out_specs))(rows, cells)
    assert [x.tolist() for x in results] == [6, [3, 4], 11, 4]


def test_collected_values_are_joined_and_half_precision_is_widened():
    collect = clu.metrics.CollectingMetric.from_outputs(["x"])

    def step(x):
        half = clu.metrics.Average.from_model_output(x.astype(jnp.bfloat16))
        return tm.all_reduce([collect.from_model_output(x=x), half], "data")

    collected, mean = computed(on_four(step)(np.float32([256, 1, 0.5, 0.25])))
    assert collected["x"].tolist() == [256, 1, 0.5, 0.25]
    assert mean == 257.75 / 4


def test_what_cannot_be_reduced_is_named():
    @flax.struct.dataclass
    class InPython(clu.metrics.Metric):
        value: jax.Array

        def merge(self, other):
            return self if self.value > other.value else other

    class SlowestDevice(tm.Sum):
        def _reduce_merge(self, other):
            return SlowestDevice(jnp.maximum(self.total, other.total))

    def reduce(make):
        jax.eval_shape(on_four(lambda x: tm.all_reduce(make(x[0]), "data")), np.ones(4))

    with pytest.raises(TypeError, match=r"'loss' is a .*, not a metric"):
        reduce(lambda x: {"loss": x})
    with pytest.raises(ValueError, match="Cannot reduce metric 'best'"):
        reduce(lambda x: {"best": InPython(x)})
    with pytest.raises(ValueError, match="'wait' adds over steps but not over devices"):
        reduce(lambda x: tm.Accumulator.create({"wait": SlowestDevice(x)}))
