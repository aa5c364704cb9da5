"""The scorer on a stream of rows, against seqio calling the same functions."""

import json
import tracemalloc

import clu.values
import numpy as np
import pytest
import seqio
from sklearn import metrics as sklearn

from t5x_metrics._src.scoring import table
from t5x_metrics._src.scoring.estimates import Estimate, Interval, from_tags, to_tags
from t5x_metrics._src.scoring.scorer import Scorer, metric_fns
from tests.text.rows import rows_of
from tests.text.test_metric_fns import PREDICTIONS, SCORES, TARGETS, evaluate


def rows():
    for target, prediction, score in zip(TARGETS, PREDICTIONS, SCORES.tolist(), strict=True):
        row = {"target": target, "prediction": prediction, "score": score, "aux_x": score}
        yield json.loads(json.dumps(row))


def numbers(summary):
    return {tag: scalar.value for tag, scalar in summary.items()}


def mean_score(targets, scores):
    return {"mean_score": scores.mean()}


def mean_aux(targets, predictions, aux_values, scale=2):
    return {"mean_aux": scale * aux_values["x"].mean()}


mean_score.intervals = mean_aux.intervals = True


def test_rows_give_the_values_of_the_seqio_functions():
    metrics = ["log_likelihood", "f1", "accuracy", "wer", mean_score, mean_aux]
    values = numbers(Scorer(metrics, ["other"]).score(rows()))
    assert values == evaluate(metric_fns(metrics, ["other"]))
    expected = sklearn.f1_score(TARGETS, PREDICTIONS, average="macro")
    assert values["f1"] == pytest.approx(100 * expected)
    assert values["invalid_labels"] == 0


@pytest.mark.parametrize(
    ("metrics", "needs"),
    [
        ([], set()),
        ("rouge", {"prediction"}),
        (["log_likelihood", mean_score], {"score"}),
        ([mean_aux, "log_likelihood"], {"prediction", "aux", "score"}),
    ],
)
def test_needs_only_what_the_metrics_read(metrics, needs):
    scorer = Scorer(metrics, labels=["yes"])
    assert scorer.needs == needs
    fields = {"target", *("aux_x" if need == "aux" else need for need in needs)}
    values = scorer.score({field: row[field] for field in fields} for row in rows())
    assert ("invalid_labels" in values) == ("prediction" in needs)


def test_a_function_gets_the_types_that_seqio_gives():
    seen = {}

    def of_scores(targets, scores):
        seen.update(targets=targets, scores=scores)
        return {}

    def of_aux(targets, predictions, aux_values):
        seen.update(predictions=predictions, **aux_values)
        return {}

    row = {"target": "a", "prediction": "b", "aux_ids": [1, 2], "aux_p": [0.5, "NaN"]}
    tenth = np.float32(-0.1)
    stream = [row | {"score": float(tenth)}, row | {"score": "-Infinity"}]
    values = numbers(Scorer([of_scores, of_aux, "log_likelihood"]).score(stream))
    assert values["log_likelihood"] == -np.inf
    assert (seen["targets"], seen["predictions"]) == (["a", "a"], ["b", "b"])
    np.testing.assert_array_equal(
        np.sort(seen["scores"]), np.float32([-np.inf, tenth]), strict=True
    )
    np.testing.assert_array_equal(seen["ids"], np.int32([[1, 2]] * 2), strict=True)
    np.testing.assert_array_equal(seen["p"], np.float32([[0.5, np.nan]] * 2), strict=True)


def test_seqios_values_become_clus():
    array = np.zeros((1, 2, 1))

    def everything(targets, predictions):
        return {
            "scalar": seqio.metrics.Scalar(np.float32(2)),
            "text": seqio.metrics.Text("é".encode()),
            "image": seqio.metrics.Image(array),
            "histogram": seqio.metrics.Histogram(array),
            "audio": seqio.metrics.Audio(array, 8000),
            "generic": seqio.metrics.Generic(array, "metadata"),
        }

    values = Scorer([everything]).score(rows())
    assert values["scalar"] == clu.values.Scalar(2.0)
    assert values["text"] == clu.values.Text("é")
    with_arrays = {
        "image": clu.values.Image(array),
        "histogram": clu.values.Histogram(array, 30),
        "audio": clu.values.Audio(array, 8000),
        "generic": clu.values.Summary(array, "metadata"),
    }
    for name, expected in with_arrays.items():
        assert type(values[name]) is type(expected)
        np.testing.assert_equal(vars(values[name]), vars(expected))


@pytest.mark.parametrize(
    "function",
    [
        lambda predictions, targets: {},
        lambda targets, predictions, more: {},
        lambda targets, *, scores: {},
    ],
)
def test_refuses_the_signatures_that_seqio_refuses(function):
    with pytest.raises(ValueError, match="must have positional arguments"):
        seqio.metrics.LegacyMetric.empty(function, None)
    with pytest.raises(ValueError, match="Name its parameters"):
        Scorer([function])


def test_mistakes():
    with pytest.raises(ValueError, match="Two metrics would be logged as 'accuracy'"):
        Scorer(["accuracy", lambda targets, predictions: {"accuracy": 1}]).score(rows())
    with pytest.raises(ValueError, match="need `score`, and example 1 has none"):
        Scorer("log_likelihood").score([{"target": "a", "prediction": "a"}])
    with pytest.raises(ValueError, match="no examples"):
        Scorer("accuracy").score([])
    with pytest.raises(ValueError, match="1 of 3 targets are none"):
        Scorer(["wer", "f1/1", "pearson"]).check_targets(iter(["1", "2", "three"]))


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (0.5, "The metric function own returned 0.5. Return a dict"),
        (None, "The metric function own returned None. Return a dict"),
        ({"by_class": [0.5, 1.0]}, "returned 2 values for 'by_class'"),
    ],
)
def test_says_what_a_function_must_return(result, message):
    def own(targets, predictions):
        return result

    with pytest.raises(ValueError, match=message):
        Scorer([own]).score(rows())


def test_named_metrics_keep_no_texts():
    size, length = 2000, 5000
    stream = ({"target": f"{i:0{length}}", "prediction": f"{i:1<{length}}"} for i in range(size))
    scorer = Scorer(["accuracy", "f1"])
    tracemalloc.start()
    try:
        values = numbers(scorer.score(stream))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert values["invalid_labels"] == size
    assert peak < size * length / 4


COMPUTED = [name for name, each in table.TEXT_METRICS.items() if each.needs != "metrics"]


@pytest.mark.parametrize("name", [*COMPUTED, "f1/1 2"])
def test_the_direction_prefers_right_answers(name):
    metric = table.find(name)
    targets = ["1", "2", "3"] if name in ("pearson", "spearman") else ["1 2", "3 4 5 6 7", "8"]
    if name in ("numeric_accuracy", "json_valid"):
        targets = ["1", "2", "3"]
    shared = {"choices": ["a", "b"], "right_choice": 0, "scored_tokens": 2}
    good = shared | {"score": -1, "is_greedy": True, "choice_scores": [-1, -2]}
    bad = shared | {"score": -9, "is_greedy": False, "choice_scores": [-2, -1]}
    last = "{" if name == "json_valid" else "0"
    right = metric.measure(good | row for row in rows_of(targets, targets))(np.ones(3))
    wrong = metric.measure(bad | row for row in rows_of(targets, [*targets[1:], last]))(np.ones(3))
    assert right > wrong if metric.higher_is_better else right < wrong


def test_estimates_survive_their_tags():
    estimates = {"f1/a": Estimate(2, Interval(1, 3)), "n": Estimate(4), "x/ci95_low": Estimate(5)}
    assert from_tags(to_tags(estimates)) == estimates


@pytest.mark.parametrize(("invalid", "level"), [(1, "INFO"), (9, "WARNING")])
def test_only_many_invalid_predictions_are_a_warning(invalid, level, caplog):
    caplog.set_level("INFO", "t5x_metrics")
    rows = [{"target": "a", "prediction": "?" if i < invalid else "a"} for i in range(20)]
    assert Scorer("f1").score(rows)["invalid_labels"].value == invalid
    assert [record.levelname for record in caplog.records] == [level]
