"""A sum of integers is exact, or reading it is an error. It never wraps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import t5x_metrics as tm

LARGE = jnp.full(3, 2**30, jnp.int32)
each = jax.vmap(tm.Sum.from_model_output)


class Hits(tm.Metric):
    hits: jax.Array
    count: jax.Array

    def compute(self):
        return jnp.float32(self.hits) / jnp.float32(self.count)


def merged(values, make=tm.Sum.from_model_output):
    return functools.reduce(tm.Metric.merge, map(make, values))


def over_parts(values):
    def part(value):
        return tm.all_reduce(tm.Sum.from_model_output(value), "parts")

    return jax.vmap(part, axis_name="parts", out_axes=None)(values)


def by_group(values):
    cls = tm.by_group(tm.Sum, list("abcdefghi"))  # So many that it takes one pass.
    return tm.Sum(cls.from_model_output(values, groups=[1, 1, 1]).metrics.total[1])


def in_one_step(values):
    metric = tm.Sum.from_model_output(values)
    return tm.Accumulator.create(metric).add(metric).add(tm.Sum(0))


WAYS = {
    "merge": merged,
    "jit": jax.jit(merged),
    "one call": jax.jit(tm.Sum.from_model_output),
    "reduce": jax.jit(lambda values: each(values).reduce()),
    "all_reduce": jax.jit(over_parts),
    "by_group": jax.jit(by_group),
    "steps": jax.jit(functools.partial(merged, make=tm.Step)),
    "Accumulator": in_one_step,
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_a_total_is_exact_or_an_error(way):
    assert way(jnp.array([2**30, 2**30 - 2, 1])).compute() == 2**31 - 1
    assert way(jnp.array([-(2**30), -(2**30), 0])).compute() == -(2**31)
    for values in (LARGE, -LARGE, jnp.full(3, 2**31 - 1)):  # The last wraps to a plausible sum.
        with pytest.raises(OverflowError, match=r"32 bits.*floats"):
            way(values).compute()


def test_an_overflow_outlasts_later_merges():
    wrapped = merged(LARGE)
    for later in (wrapped.merge(tm.Sum(-5)), jax.device_get(wrapped).merge(tm.Sum(np.int32(5)))):
        with pytest.raises(OverflowError):
            later.compute()
    assert np.isnan(tm.Sum.empty().merge(wrapped).compute())
    assert np.isnan(tm.Accumulator.create(tm.Sum.empty()).add(wrapped).compute())
    with pytest.raises(OverflowError, match=r"Hits\.count"):
        merged(LARGE, lambda count: Hits(jnp.int32(1), count)).compute()


def test_compiled_code_calls_the_host_only_to_read_an_overflow():
    assert "callback" not in str(jax.make_jaxpr(merged)(LARGE))
    read = jax.jit(lambda values: merged(values).compute())
    assert read(jnp.array([2**30, 1, 2])) == 2**30 + 3
    with pytest.raises((ValueError, RuntimeError), match="passed 32 bits"):
        read(LARGE).block_until_ready()


def test_a_sum_is_read_under_vmap_and_shard_map():
    def read(values):
        return tm.Sum.from_model_output(values).compute()[None]

    mesh, values = jax.sharding.Mesh(jax.devices(), "d"), jnp.arange(8)
    sharded = jax.shard_map(read, mesh=mesh, in_specs=jax.P("d"), out_specs=jax.P("d"))
    assert jax.jit(sharded)(values).tolist() == [1, 5, 9, 13]
    assert jax.vmap(read)(values.reshape(4, 2))[:, 0].tolist() == [1, 5, 9, 13]


@pytest.mark.parametrize("value", [np.int32(2**30 + 1), 2**30 + 1])
def test_integers_on_the_host_are_exact(value):
    assert merged([value] * 3, tm.Sum).compute() == 3 * (2**30 + 1)


@pytest.mark.parametrize("value", [jnp.int8(100), jnp.bool_(True), jnp.float16(30_000)])
def test_narrow_state_is_added_in_32_bits(value):
    stacked = tm.Sum(jnp.stack([value] * 3))
    for metric in (merged([value] * 3, tm.Sum), stacked.reduce()):
        assert float(metric.compute()) == 3 * float(value)
