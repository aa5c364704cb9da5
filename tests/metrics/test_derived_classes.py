"""Classes that are made from others are pickled, as are the objects that hold them."""

import abc
import copy
import functools
import pickle
import sys

import clu.metrics
import jax
import jax.numpy as jnp
import pytest

import t5x_metrics as tm
from tests import processes

OUTPUTS = {
    "values": jnp.array([1.0, 3.0]),
    "logits": jnp.array([[3.0, 2.0, 1.0], [3.0, 2.0, 1.0]]),
    "labels": jnp.array([1, 2]),
    "groups": jnp.array([0, 1]),
}


def first(values, **_):
    return values[0]


def scaled(values, factor=2.0, **_):
    return factor * values


class Top2(tm.TopKAccuracy.with_k(2), abc.ABC):
    pass


def classes():
    return {
        "with_k": tm.TopKAccuracy.with_k(2),
        "with_classes": tm.ConfusionMatrix.with_classes(3),
        "with_buckets": tm.Histogram.with_buckets([0, 2], [0.5]),
        "from_output": tm.LastValue.from_output("values"),
        "from_fun": tm.Average.from_fun(scaled),
        "aux": tm.AuxLosses.from_fun(first),
        "by_group": tm.by_group(clu.metrics.Average, ["a", "b"]),
        "nested": tm.by_group(tm.Sum.from_fun(scaled), ["a", "b"]).from_fun(dict),
        "subclass": Top2,
    }


def metrics():
    return {name: cls.from_model_output(**OUTPUTS) for name, cls in classes().items()}


def objects():
    step = metrics()
    running = tm.Running(classes()["from_fun"])
    running.update(**OUTPUTS)
    return step, tm.Accumulator.create(step).add(step), running


def go_on(step, accumulator, running):
    fresh = metrics()
    assert jax.tree.structure(step) == jax.tree.structure(fresh)
    merged = jax.jit(lambda a, b: {name: a[name].merge(b[name]) for name in a})(step, fresh)
    for values in (accumulator.add(fresh).compute(), {k: m.compute() for k, m in merged.items()}):
        assert (values["with_k"], values["subclass"], values["from_fun"]) == (0.5, 0.5, 4)
        assert values["nested"] == {"a": 4, "b": 12}
    running.update(values=jnp.array([8.0, 8.0]))
    assert running.compute() == 10


@pytest.mark.parametrize("name", classes())
def test_a_class_comes_back_as_itself(name):
    cls = classes()[name]
    assert pickle.loads(pickle.dumps(cls)) is cls
    assert type(copy.deepcopy(cls.empty())) is cls


def test_a_partial_function_is_stored_with_its_arguments():
    cls = tm.Sum.from_fun(functools.partial(scaled, factor=10.0))
    assert pickle.loads(pickle.dumps(cls)).from_model_output(**OUTPUTS).compute() == 40


@pytest.mark.slow
def test_another_process_goes_on(tmp_path):
    path = tmp_path / "metrics.pkl"
    path.write_bytes(pickle.dumps(objects()))
    script = f"""
import pickle
stored = pickle.load(open({str(path)!r}, "rb"))
from {__name__} import go_on
go_on(*stored)
"""
    processes.run([sys.executable, "-c", script])
