"""Notices a change in the parts of CLU and JAX that the metrics use, and that promise nothing."""

import clu.metrics
import jax
import jax.numpy as jnp
import pytest

import t5x_metrics as tm
from t5x_metrics._src.metrics.clu_internals import merge_parts, metrics_of
from t5x_metrics._src.metrics.merge_analysis import analyse_merge


@pytest.fixture
def standard_promotion():
    """CLU's own metrics divide floats by integers."""
    with jax.numpy_dtype_promotion("standard"):
        yield


@pytest.mark.parametrize("cls", [clu.metrics.LastValue, tm.LastValue])
def test_parts_of_a_batch_merge_as_in_clus_reduce(cls, standard_promotion):
    a, b = cls.from_model_output(jnp.array([1.0])), cls.from_model_output(jnp.array([3.0]))
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), a, b)
    assert merge_parts(a, b).compute() == stacked.reduce().compute() == 2
    assert a.merge(b).compute() == 3


def test_a_collections_metrics_are_those_that_clu_computes(standard_promotion):
    collection = clu.metrics.Collection.create(loss=clu.metrics.Average.from_output("loss")).empty()
    assert list(metrics_of(collection)) == list(collection.compute()) == ["loss"]


@pytest.mark.parametrize(
    ("merge", "adds"),
    [
        (lambda a, b: a + b, True),
        (lambda a, b: sum([b, a]), True),
        (jax.jit(lambda a, b: a + b), True),
        (lambda a, b: jnp.copy(a) + b.astype(jnp.float32), True),
        (lambda a, b: a + b.astype(jnp.int32), False),
        (lambda a, b: a + a, False),
        (jnp.maximum, False),
    ],
)
def test_a_sum_is_found_in_jaxs_trace(merge, adds):
    class Merged(tm.Metric):
        value: jax.Array = tm.merged_by(merge, empty=0)

    leaves = (jax.ShapeDtypeStruct((), jnp.float32),)
    ((_, found),) = analyse_merge(jax.tree.structure(Merged(0.0)), leaves)
    assert found == adds
