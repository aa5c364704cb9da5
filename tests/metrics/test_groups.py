import clu.metrics
import jax
import jax.numpy as jnp
import metrax
import numpy as np
import pytest

import t5x_metrics as tm

VALUES = np.array([[1.0, 3.0, 10.0, 99.0], [20.0, 30.0, 5.0, 99.0]], np.float32)
GROUPS = np.array([[0, 0, 1, -1], [1, 1, 0, -1]])


@pytest.mark.parametrize(
    ("cls", "reference"),
    [
        (tm.Average, np.mean),
        (clu.metrics.Average, np.mean),
        (tm.Std, np.std),
        (tm.Min, np.min),
        (tm.LastValue, np.mean),
        (tm.AveragePerStep, np.sum),
    ],
)
def test_any_metric_splits_within_packed_rows(cls, reference):
    step = jax.jit(tm.by_group(cls, ["a", "b"]).from_model_output)(VALUES, groups=GROUPS)
    values = tm.Accumulator.create(step).add(step).add(step).compute()
    assert values == pytest.approx({k: reference(VALUES[i == GROUPS]) for i, k in enumerate("ab")})


def test_per_example_groups_meet_a_per_token_mask():
    metric = tm.by_group(tm.Sum, ["a", "b", "absent"])
    values = metric.from_model_output(VALUES, groups=[1, 0], mask=VALUES < 99).compute()
    assert values == {"a": 55, "b": 14, "absent": 0}


@pytest.mark.slow
def test_sums_within_groups_stay_exact():
    step = tm.by_group(tm.Sum, ["a"]).from_model_output(jnp.array([2**30 + 1]), groups=[0])
    assert tm.Accumulator.create(step).add(step).add(step).compute() == {"a": 2**31 + 2}


@pytest.mark.slow
def test_a_metric_that_ignores_the_mask_is_refused_until_its_argument_is_named():
    outputs = {"predictions": jnp.array([1.0, 3.0]), "labels": jnp.zeros(2), "groups": [0, 1]}
    with jax.numpy_dtype_promotion("standard"):
        metric = tm.by_group(metrax.MSE, ["a", "b"], mask_argument="sample_weights")
        assert metric.from_model_output(**outputs).compute() == {"a": 1, "b": 9}
    with pytest.raises(ValueError, match="every group would get the same value"):
        tm.by_group(tm.TimeRate, ["a", "b"]).from_model_output(3.0, groups=[0, 1])


@pytest.mark.parametrize("names", [[], ["a", "a"], "ab"])
def test_bad_names(names):
    with pytest.raises(ValueError, match="each group once"):
        tm.by_group(tm.Sum, names)


def test_from_output_forwards_groups_and_other_groups_do_not_merge():
    outputs = {"loss": VALUES, "groups": [[0], [1]], "mask": VALUES < 99}
    metric = tm.by_group(tm.Sum, ["a", "b"]).from_output("loss").from_model_output(**outputs)
    assert metric.compute() == {"a": 14, "b": 55}
    with pytest.raises(ValueError, match="Cannot merge the groups"):
        metric.merge(tm.by_group(tm.Sum, ["b", "a"]).empty())
