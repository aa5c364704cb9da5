"""The Accumulator merges, resets and saves. `Running` keeps several metrics."""

import functools
import pickle

import clu.metrics
import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import t5x_metrics as tm

VALUES = np.float32([[2**24, 3], [1, 2], [0.5, 7], [0.25, 4]])  # By step, for two seeds.


def measure(value):
    return {
        "sum": tm.Sum(value),
        "tokens": tm.Sum(jnp.int32(2**31 - 1)),
        "per/step": tm.AveragePerStep(total=value),
        "min": tm.Min(value),
        "nested": {"last": tm.LastValue(value=value)},
    }


def expected(values):
    values = values.astype(np.float64)
    return {
        "sum": values.sum(axis=0).tolist(),
        "tokens": np.full(values.shape[1:], len(values) * (2**31 - 1)).tolist(),
        "per/step": values.mean(axis=0).tolist(),
        "min": values.min(axis=0).tolist(),
        "nested": {"last": values[-1].tolist()},
    }


def accumulate(values):
    empty = tm.Accumulator.create(measure(jnp.float32(0)))
    return functools.reduce(tm.Accumulator.add, map(measure, values), empty)


def computed(acc):
    return jax.tree.map(lambda x: x.tolist(), acc.compute())


@pytest.mark.parametrize("cut", range(5))
def test_a_merge_equals_one_run_wherever_it_is_cut(cut):
    values = VALUES[:, 0]
    merged = jax.jit(tm.Accumulator.merge)(accumulate(values[:cut]), accumulate(values[cut:]))
    assert computed(merged) == expected(values)


def test_reset_forgets_everything():
    acc = jax.jit(tm.Accumulator.reset)(accumulate(VALUES[:, 0]))
    assert computed(acc.add(measure(VALUES[2, 1]))) == expected(VALUES[2:3, 1])


@pytest.mark.slow
def test_stacked():
    first, second = (jax.vmap(accumulate, in_axes=1)(part) for part in np.split(VALUES, 2))
    restored = second.reset().set_state(first.get_state())
    assert computed(restored.merge(second)) == expected(VALUES)
    with pytest.raises(ValueError, match=r"stacked as \(2,\) and \(\)"):
        first.merge(accumulate([]))
    with pytest.raises(ValueError, match="stacked alike"):
        accumulate([]).set_state(first.get_state())


def through_numpy(state, folder):
    np.savez(folder / "state.npz", **state)
    return np.load(folder / "state.npz")


def through_flax(state, _):
    return flax.serialization.msgpack_restore(flax.serialization.to_bytes(state))


def through_orbax(state, folder):
    import orbax.checkpoint as ocp

    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "state", {"metrics": state})
        checkpointer.wait_until_finished()
        return checkpointer.restore(folder / "state", {"metrics": state})["metrics"]


@pytest.mark.parametrize(
    "store", [through_numpy, through_flax, pytest.param(through_orbax, marks=pytest.mark.slow)]
)
def test_saved_state_goes_on_exactly(store, tmp_path):
    state = accumulate(VALUES[:3, 0]).get_state()
    assert {"sum/total", "nested/last/count"} < set(state)
    restored = accumulate([]).set_state(store(state, tmp_path))
    assert computed(restored.add(measure(VALUES[3, 0]))) == expected(VALUES[:, 0])


def test_other_metrics_are_refused():
    acc = tm.Accumulator.create({"a": tm.Sum(1.0)})
    renamed, retyped = (tm.Accumulator.create(m) for m in ({"b": tm.Sum(1.0)}, {"a": tm.Sum(1)}))
    with pytest.raises(ValueError, match=r"lacks \['a/total'\], and has \['b/total'\]"):
        acc.set_state(renamed.get_state())
    with pytest.raises(ValueError, match=r"is uint32 .* not float32"):
        acc.set_state(retyped.get_state())
    with pytest.raises(ValueError, match="format version 2"):
        acc.set_state(acc.get_state() | {"version": 2})
    with pytest.raises(ValueError, match=r"Metric 'a' .* absent"):
        acc.merge(renamed)
    with pytest.raises(ValueError, match="other shapes or dtypes"):
        acc.merge(retyped)
    with pytest.raises(TypeError, match="Metrics go to `add`"):
        acc.merge({"a": tm.Sum(1.0)})


def test_an_unpickled_accumulator_merges():
    acc = tm.Accumulator.create(tm.Sum(1)).add(tm.Sum(2))
    assert acc.merge(pickle.loads(pickle.dumps(acc))).compute() == 4


@pytest.mark.parametrize("container", [dict, clu.metrics.Collection.create])
def test_running_keeps_several_metrics(container):
    running = tm.Running(container(mean=tm.Average.from_output("x"), most=tm.Max.from_output("y")))
    running.update(x=[1.0, 1.0, 1.0], y=[9.0])
    assert running(x=[5.0], y=[2.0]) == {"mean": 5, "most": 2}
    with pytest.raises(ValueError, match="reads the output 'y'"):
        running.update(x=[100.0])
    assert pickle.loads(pickle.dumps(running)).compute() == {"mean": 2, "most": 9}
    running.reset()
    running.update(x=[3.0], y=[1.0])
    assert running.compute() == {"mean": 3, "most": 1}


def test_the_merged_metrics_are_had_in_64_bits():
    running = tm.Running({"tokens": tm.Sum, "error": tm.with_error(tm.Average)})
    values = [2**30, 2**30 + 256, 2**30 + 512]
    for value in values:
        running.update(values=[value])
    merged = running.metrics()
    assert merged["tokens"].total == sum(values)
    low, high = merged["error"].interval()
    assert low < 2**30 + 256 < high

    seeds = jax.vmap(tm.Max.from_model_output)(jnp.array([[1.0, 3.0], [0.0, 4.0]]))
    stacked = jax.vmap(tm.Accumulator.create)(seeds).add(seeds).metrics()
    assert stacked.compute().tolist() == [3, 4]
