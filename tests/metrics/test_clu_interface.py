import clu.metrics
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec

import t5x_metrics as tm


@pytest.mark.parametrize("mask", [[[1], [0]], [1, 0], [[True, True], [False, False]]])
def test_a_mask_lines_up_with_the_leading_axes(mask):
    assert tm.Average.from_model_output([[1, 3], [10, 20]], mask=mask).compute() == 2


@pytest.mark.parametrize("shape", [(3,), (1,), (1, 3), (2, 2), (2, 3, 1)])
@pytest.mark.parametrize("argument", ["mask", "weights"])
@pytest.mark.parametrize("cls", [tm.Sum, tm.Average, tm.Std, tm.Average.from_output("values")])
def test_any_other_shape_is_an_error_with_both_shapes(cls, argument, shape):
    with pytest.raises(ValueError, match=argument) as error:
        cls.from_model_output(values=np.ones((2, 3)), **{argument: np.ones(shape)})
    assert str(shape) in str(error.value)
    assert "(2, 3)" in str(error.value)


def test_weights_are_forwarded():
    outputs = {"loss": [1, 3], "weights": [0.5, 1.5]}
    for cls in (tm.Average.from_output("loss"), tm.Average.from_fun(lambda loss, **_: loss)):
        assert cls.from_model_output(**outputs).compute() == 2.5
    own_mask = tm.Average.from_fun(lambda loss, **_: {"values": loss, "mask": [0, 1]})
    assert own_mask.from_model_output(**outputs, mask=[1, 0]).compute() == 3
    with pytest.raises(ValueError, match=r"'lss'.*\['loss', 'weights'\]"):
        tm.Average.from_output("lss").from_model_output(**outputs)


def test_std_of_large_values_one_at_a_time():
    std = tm.Std.empty()
    for value in np.float32([10000.0, 10000.5, 10001.0]):
        std = std.merge(tm.Std.from_model_output(value))
    assert std.compute() == pytest.approx(0.408248, abs=1e-6)


def test_perplexity_weighs_tokens_not_batches():
    batches = [tm.Perplexity.from_model_output(x) for x in ([1.0], [3.0, 3.0, 3.0])]
    assert batches[0].merge(batches[1]).compute() == pytest.approx(np.exp(10 / 4))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_is_summed_in_float32(dtype):
    values = jnp.full(70_000, 2.5, dtype)
    assert tm.Sum.from_model_output(values).compute() == 175_000
    assert tm.Average.from_model_output(values, mask=jnp.ones_like(values)).compute() == 2.5


def test_last_value():
    assert tm.LastValue(value=0.02, count=1).compute() == pytest.approx(0.02)
    assert tm.LastValue.from_model_output(0.02).value == pytest.approx(0.02)
    assert tm.LastValue(value=3, count=4).merge(tm.LastValue.empty()).compute() == 3
    with pytest.raises(ValueError, match="either"):
        tm.LastValue()


def test_a_collection_gathered_over_devices():
    Metrics = clu.metrics.Collection.create(
        loss=tm.Average.from_output("loss"),
        std=tm.Std.from_output("loss"),
        last=tm.LastValue.from_output("loss"),
        learning_rate=tm.LastValue.from_output("learning_rate"),
        accuracy=tm.Accuracy,
        steps=tm.StepsPerTime,
        seconds=tm.Time,
    )

    def step(loss, mask):
        logits, labels = jnp.stack([loss, jnp.full_like(loss, 2.5)], -1), np.zeros(2, np.int64)
        return Metrics.gather_from_model_output(
            loss=loss, mask=mask, learning_rate=0.02, logits=logits, labels=labels
        )

    mesh = jax.sharding.Mesh(jax.devices(), "batch")
    specs = {"in_specs": PartitionSpec("batch"), "out_specs": PartitionSpec()}
    gathered = jax.jit(jax.shard_map(step, mesh=mesh, check_vma=False, **specs))(
        jnp.arange(8.0), jnp.arange(8) < 5
    )
    merged = tm.set_step_metrics_num_steps(Metrics.empty().merge(gathered), 1)
    values = jax.tree.map(float, tm.set_time_metrics_duration(merged, 2.0).compute())
    expected = {"loss": 2, "std": 2**0.5, "last": 2, "learning_rate": 0.02, "accuracy": 0.4}
    assert values == pytest.approx({**expected, "steps": 0.5, "seconds": 2})


@pytest.mark.parametrize("cls", [tm.Accuracy, tm.TopKAccuracy.with_k(1)])
def test_a_tie_goes_as_argmax_has_it_and_bad_input_gives_nan(cls):
    assert cls.from_model_output(logits=[[1.0, 1.0]] * 3, labels=[0, 1, 1]).total == 1
    for logits, label in (([0.0, np.nan], 0), ([0.0, 1.0], -1), ([0.0, 1.0], 2)):
        metric = cls.from_model_output(logits=[[0.0, 1.0], logits], labels=[1, label])
        assert np.isnan(metric.compute())


def test_bad_labels_are_refused():
    with pytest.raises(ValueError, match=r"\(2, 3\).*\(3,\)"):
        tm.Accuracy.from_model_output(logits=np.ones((2, 3)), labels=[0, 1, 2])
    with pytest.raises(ValueError, match="integer"):
        tm.Accuracy.from_model_output(logits=np.ones((2, 3)), labels=[0.0, 1.0])
    with pytest.raises(ValueError, match="with_classes"):
        tm.ConfusionMatrix.from_model_output(predictions=[0], labels=[0])
    stray = tm.ConfusionMatrix.with_classes(2).from_model_output(predictions=[0, 0], labels=[0, 2])
    assert all(np.isnan(value).all() for value in stray.compute().values())


def test_one_bucket_counts_past_float32s_integers():
    histogram = jax.jit(tm.Histogram.with_buckets([0.5]).from_model_output)
    assert histogram(jnp.zeros(2**24 + 2**10)).counts[0] == 2**24 + 2**10


@pytest.mark.slow
def test_many_small_weights_in_one_cell():
    size = 2**20
    weights, labels = np.full(size, 0.1, np.float32), (np.arange(size) % 8 == 0).astype(int)
    histogram = tm.Histogram.from_model_output(np.full(size, 2.5), weights=weights).compute()
    assert [histogram["count"], histogram["mean"]] == pytest.approx([size / 10, 2.5], rel=1e-6)
    matrix = tm.ConfusionMatrix.with_classes(2).from_model_output(
        predictions=np.zeros(size, int), labels=labels, weights=weights
    )
    assert matrix.compute()["accuracy"] == pytest.approx(7 / 8, rel=1e-6)


def test_counting_metrics_on_an_explicitly_sharded_mesh():
    sharding = jax.NamedSharding(jax.make_mesh((4,), ("d",)), PartitionSpec("d"))
    logits, labels = jax.device_put((np.eye(4, dtype=np.float32), np.arange(4)), sharding)
    with jax.set_mesh(sharding.mesh):
        matrix = jax.jit(tm.ConfusionMatrix.from_model_output)(logits=logits, labels=labels)
        histogram = jax.jit(tm.Histogram.with_buckets([0.5]).from_model_output)(logits)
    np.testing.assert_array_equal(matrix.matrix, np.eye(4))
    assert histogram.counts.tolist() == [12, 4]


def test_nan_logits_are_no_class_in_a_confusion_matrix():
    metric = tm.ConfusionMatrix.from_model_output(logits=np.full((2, 2), np.nan), labels=[0, 0])
    assert np.isnan(metric.compute()["accuracy"])


def test_subclasses_and_wrappers_keep_their_arguments():
    class Latest(tm.LastValue):
        pass

    assert Latest(value=0.5).compute() == 0.5
    aux = tm.AuxLosses.from_output("aux").from_model_output(aux={"a": 1.0}, mask=[1, 0])
    assert aux.compute() == (1, {"a_loss": 1})
    assert tm.create_metrics_dict({"x": jnp.bfloat16(2.5)})["x"].total.dtype == jnp.float32
