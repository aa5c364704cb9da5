"""Each device keeps an Accumulator of its own, in `shard_map` and `scan`, with no cast."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType

import t5x_metrics as tm

VALUES = np.random.default_rng(0).normal(3, size=(5, 8)).astype(np.float32)  # Steps of 8 rows.
WHOLE = VALUES.astype(np.float64)
EXPECTED = {
    "mean": WHOLE.mean(),
    "least": WHOLE.min(),
    "last": WHOLE[-1].mean(),
    "per step": WHOLE.sum() / 5,
    "rows": 40 * 2**28,
}
BY_ROW = jax.P(None, "data")


def measure(values):
    return {
        "mean": tm.Average.from_model_output(values),
        "least": tm.Min.from_model_output(values),
        "last": tm.LastValue.from_model_output(values),
        "per step": tm.AveragePerStep.from_model_output(values),
        "rows": tm.Sum(jnp.int32(values.size * 2**28)),  # The same on each device.
    }


OUTSIDE = jax.eval_shape(measure, VALUES[0, :2])


def over_steps(acc, values, measure=measure):
    return jax.lax.scan(lambda acc, step: (acc.add(measure(step)), None), acc, values)[0]


def sharded(function, in_specs, out_specs, shape=(4,), kind=AxisType.Auto):
    names = ("data", "model")[: len(shape)]
    mesh = jax.make_mesh(shape, names, (kind,) * len(shape), devices=jax.devices()[:4])
    mapped = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_specs))

    def run(*args):
        placed = [jax.NamedSharding(mesh, spec) for spec in in_specs]
        return mapped(*map(jax.device_put, args, placed))

    return run


@pytest.mark.parametrize(
    ("example", "shape"),
    [(measure, (2, 2)), (lambda x: jax.eval_shape(measure, x), (2, 2)), (lambda _: OUTSIDE, (4,))],
    ids=["metrics", "their shapes", "shapes from outside"],
)
def test_one_that_is_created_on_each_device(example, shape):
    def window(values):
        acc = over_steps(tm.Accumulator.create(example(values[0])), values)
        return tm.all_reduce(over_steps(acc.reset(), values), "data")

    assert sharded(window, (BY_ROW,), jax.P(), shape)(VALUES).compute() == pytest.approx(EXPECTED)


def test_one_of_reduced_metrics_is_the_same_on_all_devices():
    def whole(values):
        return tm.all_reduce({"mean": tm.Average.from_model_output(values)}, "data")

    def window(values):
        return over_steps(tm.Accumulator.create(whole(values[0])), values, whole)

    assert sharded(window, (BY_ROW,), jax.P())(VALUES).compute()["mean"] == pytest.approx(
        WHOLE.mean()
    )


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_they_leave_shard_map_joined_and_come_back(kind):
    own = jax.P("data")
    acc = sharded(lambda: tm.Accumulator.create(OUTSIDE), (), own, kind=kind)()
    go_on = sharded(over_steps, (own, BY_ROW), own, kind=kind)
    acc = go_on(go_on(acc, VALUES[:2]), VALUES[2:])
    assert acc.reduce().compute() == pytest.approx(EXPECTED)
    for read in (acc.compute, acc.get_state, lambda: acc.add(measure(VALUES[0, :2]))):
        with pytest.raises(ValueError, match=r"Call its `reduce\(\)` first"):
            read()


@pytest.mark.parametrize("by_merging", [False, True])
def test_the_totals_of_a_pooled_one_count_once_when_it_goes_in_again(by_merging):
    def step(acc, values):
        metrics = measure(values)
        own = tm.Accumulator.create(metrics).add(metrics)
        return tm.all_reduce(acc.merge(own) if by_merging else acc.add(metrics), "data")

    acc, on_devices = (
        tm.Accumulator.create(OUTSIDE),
        sharded(step, (jax.P(), jax.P("data")), jax.P()),
    )
    for values in VALUES:
        acc = on_devices(acc, values)
    assert acc.compute() == pytest.approx(EXPECTED)


def test_a_stack_gives_each_device_an_entry():
    acc = jax.vmap(lambda: tm.Accumulator.create(OUTSIDE), axis_size=4)()
    own = jax.P("data")
    acc = sharded(over_steps, (own, BY_ROW), own, kind=AxisType.Explicit)(acc, VALUES)
    assert acc.compute()["mean"] == pytest.approx(WHOLE.reshape(5, 4, 2).mean(axis=(0, 2)))
    assert acc.reduce().compute() == pytest.approx(EXPECTED)


def test_reducing_seeds_leaves_the_other_axes_and_a_single_one_as_it_is():
    values = VALUES.reshape(5, 2, 4)
    metrics = jax.vmap(jax.vmap(tm.Min.from_model_output))(values)
    acc = jax.vmap(jax.vmap(tm.Accumulator.create))(metrics).add(metrics)
    assert acc.reduce().compute().tolist() == values.min(axis=(0, 2)).tolist()
    assert acc.reduce().reduce().reduce().compute() == values.min()
