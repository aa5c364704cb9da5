"""Shapes and keywords that mean something else than a metric's usual ones."""

import clu.metrics
import numpy as np
import pytest
import scipy.special
import sklearn.metrics

import t5x_metrics as tm
from t5x_metrics._src.metrics import keywords

LOGITS = {"logits": [[3.0, 2.0, 1.0, 0.0, -1.0, -2.0]] * 2, "labels": [1, 2]}
VALUES = {"values": [1.0, 100.0]}


@pytest.fixture(autouse=True)
def nothing_was_said_yet():
    keywords.warn_once.cache_clear()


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
    assert tm.AveragePerStep.from_model_output([1, 2], [1, 0]).compute().shape == ()
    assert "among the top 11 of 6 classes" in caplog.messages[0]
    assert "Pass a mask as `mask=`" in caplog.messages[1]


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
        (tm.Average.from_output("values"), VALUES, "sample_weights", [1, 0], "`weights`"),
        (tm.by_group(tm.Sum, ["a"]), {**VALUES, "groups": [0, 0]}, "maks", [1, 0], "`mask`"),
        (tm.Accuracy, LOGITS, "top_k", 2, "with_k"),
        (tm.Accuracy, LOGITS, "ignore_index", 2, "mask="),
        (tm.TopKAccuracy.with_k(1), LOGITS, "k", 2, "with_k"),
        (tm.TopKAccuracy.from_fun(lambda **_: LOGITS), {}, "k", 2, "with_k"),
        (tm.ConfusionMatrix, LOGITS, "average", "micro", "macro"),
        (tm.TimeRate, {"numerator": 3}, "duration", 2.0, "replace_duration"),
        (tm.TimeRate, {"numerator": [3, 4]}, "mask", [1, 0], "Sum"),
        (tm.StepsPerTime, {}, "num_steps", 2, "replace_steps"),
        (tm.AuxLosses, {"aux_losses": np.ones(2)}, "mask", [1, 0], "plain mean"),
    ],
)
def test_any_other_that_was_meant_gets_one_warning(cls, outputs, keyword, given, remedy, caplog):
    plain = cls.from_model_output(**outputs)
    assert not caplog.messages
    for _ in range(2):
        assert repr(cls.from_model_output(**outputs, **{keyword: given})) == repr(plain)
    (message,) = caplog.messages
    assert f"ignores `{keyword}`" in message
    assert remedy in message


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
