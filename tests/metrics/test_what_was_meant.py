"""Shapes and keywords that mean something else than a metric's usual ones."""

import clu.metrics
import jax
import numpy as np
import pytest
import scipy.special
import sklearn.datasets
import sklearn.linear_model
import sklearn.metrics

import t5x_metrics as tm

LOGITS = {"logits": [[3.0, 2.0, 1.0, 0.0, -1.0, -2.0]] * 2, "labels": [1, 2]}
VALUES = {"values": [1.0, 100.0]}


class Own(tm.Sum):
    @classmethod
    def from_model_output(cls, values, **_):
        return cls(sum(values))


@pytest.mark.slow
def test_a_single_logit_is_a_binary_classifiers():
    right = tm.Accuracy.from_model_output(logits=[[5], [5], [5], [-5]], labels=[1, 1, 1, 0])
    assert right.compute() == 1

    rng = np.random.default_rng(0)
    logits, labels = rng.normal(size=(4, 5, 1)).round(), rng.integers(2, size=(4, 5))
    true, scores = labels.ravel(), scipy.special.expit(logits.ravel())

    def value(cls):
        return cls.from_model_output(logits=logits, labels=labels).compute()

    accuracy = pytest.approx(sklearn.metrics.accuracy_score(true, scores > 0.5))
    assert value(tm.Accuracy) == value(tm.TopKAccuracy.with_k(1)) == accuracy
    assert value(tm.Perplexity) == pytest.approx(np.exp(sklearn.metrics.log_loss(true, scores)))
    matrix = sklearn.metrics.confusion_matrix(true, scores > 0.5)
    for cls in (tm.ConfusionMatrix, tm.ConfusionMatrix.with_classes(2)):
        np.testing.assert_array_equal(value(cls)["matrix"], matrix)


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
def test_logits_in_the_shape_of_the_labels_are_refused(shape):
    with pytest.raises(ValueError, match="one logit, that axis has size 1"):
        tm.Accuracy.from_model_output(logits=np.ones(shape), labels=np.ones(shape, int))


def test_a_k_that_holds_every_class_and_a_mask_in_place_of_steps(caplog):
    tm.TopKAccuracy.with_k(11).from_model_output(**LOGITS)
    assert "among the top 11 of 6 classes" in caplog.messages[0]
    with pytest.raises(ValueError, match="Pass a mask as `mask=`"):
        tm.AveragePerStep.from_model_output([1, 2], [1, 0])


@pytest.mark.parametrize("keyword", ["sample_weights", "sample_weight"])
@pytest.mark.parametrize(
    ("cls", "outputs"),
    [
        *[(cls, VALUES) for cls in (tm.Sum, tm.Average, tm.Std, tm.Min, tm.Max, tm.Histogram)],
        *[(cls, LOGITS) for cls in (tm.Accuracy, tm.TopKAccuracy, tm.Perplexity)],
        (tm.ConfusionMatrix, LOGITS),
        (tm.LossTerm, VALUES),
        (tm.LastValue, {"value": [1.0, 100.0]}),
        (tm.by_group(tm.Average, ["a"]), {**VALUES, "groups": [0, 0]}),
        (tm.Average.from_output("values"), VALUES),
        (tm.Accuracy.from_fun(lambda **_: LOGITS), {}),
        (tm.TimeRate, {"numerator": [3, 4]}),
    ],
)
def test_sample_weights_are_weights(cls, outputs, keyword, caplog):
    meant = cls.from_model_output(**outputs, **{keyword: [2, 0]})
    assert repr(meant) == repr(cls.from_model_output(**outputs, weights=[2, 0]))
    assert not caplog.messages


def test_k_and_the_number_of_classes_are_obeyed(caplog):
    assert tm.Average.from_model_output([1, 100], sample_weights=[1, 0]).compute() == 1
    assert tm.TopKAccuracy.from_model_output(**LOGITS, k=2).compute() == 0.5
    assert tm.TopKAccuracy.from_model_output(**LOGITS, top_k=1).compute() == 0
    assert tm.TopKAccuracy.with_k(2).from_model_output(**LOGITS, k=2).compute() == 0.5
    assert tm.TopKAccuracy.from_fun(lambda **_: LOGITS).from_model_output(k=2).compute() == 0.5
    counted = tm.ConfusionMatrix.from_model_output(predictions=[0], labels=[1], num_classes=3)
    assert counted.matrix.shape == (3, 3)
    assert not caplog.messages


@pytest.mark.parametrize(
    ("cls", "outputs", "keyword", "given", "remedy"),
    [
        (tm.Average, VALUES, "weight", [1, 0], "`weights`"),
        (tm.Average, VALUES, "wieghts", [1, 0], "`weights`"),
        (tm.Sum, VALUES, "masks", [1, 0], "`mask`"),
        (tm.Max, VALUES, "where", [1, 0], "`mask`"),
        (tm.Average, VALUES, "axis", 0, "vmap"),
        (tm.Std, VALUES, "ddof", 1, "population"),
        (tm.Histogram, VALUES, "bins", 10, "with_buckets"),
        (tm.Average, VALUES, "loss_mask", [1, 0], "`mask`"),
        (tm.Average, VALUES, "isValid", [True, False], "`mask`"),
        (tm.Average, {"values": 2.0}, "weight", 8, "`weights`"),
        (tm.Average, VALUES, "ignore_index", 0, "mask="),
        (tm.Average.from_output("values"), VALUES, "attention_mask", [1, 0], "`mask`"),
        (tm.Std.from_output("values"), VALUES, "ddof", 1, "population"),
        (Own.from_output("values"), VALUES, "decoder_loss_weights", [1, 0], "`weights`"),
        (tm.Accuracy.from_fun(lambda **_: LOGITS), {}, "label_mask", [1, 0], "`mask`"),
        (tm.with_error(tm.Average).from_output("values"), VALUES, "padding", [0, 1], "`mask`"),
        (tm.Accuracy, LOGITS, "class_weight", np.ones(6), "weights="),
        (tm.by_group(tm.Sum, ["a"]), {**VALUES, "groups": [0, 0]}, "maks", [1, 0], "`mask`"),
        (tm.Accuracy, LOGITS, "top_k", 2, "with_k"),
        (tm.TopKAccuracy.with_k(1), LOGITS, "k", 2, "with_k"),
        (tm.ConfusionMatrix, LOGITS, "average", "micro", "macro"),
        (tm.TimeRate, {"numerator": 3}, "duration", 2.0, "replace_duration"),
        (tm.StepsPerTime, {}, "num_steps", 2, "replace_steps"),
    ],
)
def test_any_other_that_may_be_meant_is_refused(cls, outputs, keyword, given, remedy):
    cls.from_model_output(**outputs, **{keyword: None})
    with pytest.raises(ValueError, match=f"would ignore `{keyword}`.*{remedy}"):
        cls.from_model_output(**outputs, **{keyword: given})


def test_a_collections_other_outputs_are_ignored_in_silence(caplog):
    collection = clu.metrics.Collection.create(
        accuracy=tm.Accuracy,
        loss=tm.Average.from_output("loss"),
        other=tm.Average.from_fun(lambda loss, loss_mask, **_: {"values": loss, "mask": loss_mask}),
        rate=tm.LastValue.from_output("rate"),
        tokens=tm.TimeRate.from_output("rate"),
    )
    unrelated = dict.fromkeys(["heights", "task", "weight_decay", "max", "attention_mask"], 1)
    outputs = {"loss": [1, 3], "rate": 0.5, "mask": [1, 1], "loss_mask": [0, 1]}
    collection.single_from_model_output(**LOGITS, **outputs, **unrelated)
    tm.Average.from_model_output([1], **unrelated)
    tm.Average.from_output("weight").from_model_output(weight=[70, 80])
    assert not caplog.messages


def test_an_output_that_does_not_line_up_or_that_a_function_takes_is_no_mask():
    tokens = {"attention_mask": np.ones((2, 5)), "router_weights": np.ones(3), "mask_name": "a"}
    assert tm.Average.from_model_output(**VALUES, **tokens).compute() == 50.5
    unmasked = tm.Average.from_fun(lambda values, loss_mask, **_: values)
    assert unmasked.from_model_output(**VALUES, loss_mask=[1, 0]).compute() == 50.5


SCORES = np.float32([[2, 0, 1], [0, 1, 3], [1, 2, 0], [np.nan] * 3])


@pytest.mark.parametrize(
    ("cls", "name", "scores"),
    [
        (tm.Accuracy, "logits", SCORES),
        (tm.TopKAccuracy.with_k(2), "logits", SCORES),
        (tm.Perplexity, "logits", SCORES),
        (tm.Perplexity.from_output("loss"), "loss", SCORES[:, 0]),
        (tm.ConfusionMatrix, "logits", SCORES),
        (tm.Calibration, "logits", SCORES),
        (tm.BinaryClassification.with_bins(16), "logits", SCORES[:, 0]),
        (tm.with_error(tm.Accuracy).from_fun(lambda **x: x), "logits", SCORES),
    ],
)
def test_ignored_labels_are_left_out(cls, name, scores):
    @jax.jit
    def measure(labels, mask=None, ignore_index=None):
        outputs = {name: scores, "labels": labels, "mask": mask, "ignore_index": ignore_index}
        return cls.from_model_output(**outputs)

    everything, seven = np.ones(4, bool), np.array([0, 1, 1, 7])
    masked = measure(seven, seven != 7, 9)
    assert not np.isnan(jax.tree.leaves(masked)[0]).any()
    for metric in (
        measure(np.array([0, 1, 1, -100]), everything, 9),
        measure(seven, everything, 7),
    ):
        jax.tree.map(np.testing.assert_array_equal, metric, masked)


def test_minus_100_is_no_class_but_a_number_like_any_other():
    assert tm.Accuracy.from_model_output(logits=[[0, 1], [0, 1]], labels=[1, -100]).compute() == 1
    errors = tm.Regression.from_model_output(predictions=[0, 0], labels=[0, -100]).compute()
    assert errors["mae"] == 50


def test_predictions_count_where_logits_are_given_too():
    outputs = {"logits": [[0.0, 1.0], [0.0, 1.0]], "labels": [0, 1]}
    for predictions, right in (([0, 1], 1), (np.ones((2, 2)), 0.5)):
        metric = tm.ConfusionMatrix.from_model_output(**outputs, predictions=predictions)
        assert metric.compute()["accuracy"] == right


@pytest.mark.parametrize(
    ("cls", "name", "remedy"),
    [
        (tm.Regression, "predictions", "with_outputs"),
        (tm.BinaryClassification.with_bins(16), "logits", "with_labels"),
    ],
)
def test_outputs_are_pooled_only_on_request(cls, name, remedy):
    scores, labels = np.float32([[1, -2], [3, 4]]), np.array([[1, 0], [0, 1]])
    with pytest.raises(ValueError, match=rf"{remedy}\(2\).*{name}\[..., None\]"):
        cls.from_model_output(**{name: scores}, labels=labels)
    pooled = cls.from_model_output(**{name: scores[..., None]}, labels=labels)
    assert repr(pooled) == repr(
        cls.from_model_output(**{name: scores.ravel()}, labels=labels.ravel())
    )


@pytest.mark.slow
def test_several_outputs_match_scikit_learn():
    x, labels = sklearn.datasets.load_linnerud(return_X_y=True)
    predictions = sklearn.linear_model.LinearRegression().fit(x, labels).predict(x)
    cls = tm.Regression.with_outputs(["weight", "waist", "pulse"])
    measure = jax.jit(
        lambda rows: cls.from_model_output(predictions=predictions, labels=labels, mask=rows)
    )
    first, second = measure(np.arange(20) < 7), measure(np.arange(20) >= 7)
    acc = tm.Accumulator.create(cls.empty()).add(first).add(second)
    results = acc.compute()
    assert results["r2"] == pytest.approx(0.297, abs=5e-4)
    for name, reference in {
        "r2": sklearn.metrics.r2_score,
        "rmse": sklearn.metrics.root_mean_squared_error,
        "mae": sklearn.metrics.mean_absolute_error,
    }.items():
        by_output = reference(labels, predictions, multioutput="raw_values")
        np.testing.assert_allclose(results[f"output_{name}"], by_output, rtol=1e-4)
        assert results[name] == pytest.approx(reference(labels, predictions), rel=1e-4)
    assert acc.compute_values()["output_r2/waist"].value == results["output_r2"][1]
    with pytest.raises(ValueError, match="merge the outputs"):
        first.reduce()
    with pytest.raises(ValueError, match="last axis of 3"):
        cls.from_model_output(predictions=predictions.T, labels=labels.T)
