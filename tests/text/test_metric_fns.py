"""The metric functions as seqio calls them, and their values on the terminal."""

import math

import clu.values
import numpy as np
import pytest
import scipy.stats
import seqio

from benchmarks import made_up
from t5x_metrics import TerminalWriter
from t5x_metrics._src.loop.reporter import Reporter
from t5x_metrics._src.runs.logs import RunLogs
from t5x_metrics._src.scoring.scorer import Scorer, metric_fns

TARGETS, PREDICTIONS, _ = made_up.labels(np.random.default_rng(0), 40)
SCORES = -np.arange(40, dtype=np.float32)


def evaluate(functions, targets=TARGETS, predictions=PREDICTIONS):
    kinds = seqio.metrics.ModelOutputType
    outputs = {
        kinds.PREDICTION: {"predictions": predictions},
        kinds.SCORE: {"scores": SCORES[: len(targets)]},
        kinds.PREDICTION_WITH_AUX: {"predictions": predictions, "aux_values": {"x": SCORES}},
    }
    values = {}
    for function in functions:
        kind = seqio.metrics.LegacyMetric.empty(function, None).model_output_type
        values |= function(targets=targets, **outputs[kind])
    return values


def ends(values, tag):
    return values[f"{tag}/ci95_low"], values[f"{tag}/ci95_high"]


def test_own_functions_get_bootstrap_percentiles():
    def exact(targets, predictions):
        share = np.mean(np.array(targets) == np.array(predictions))
        return {"exact": seqio.metrics.Scalar(100 * share), "first": seqio.metrics.Text("a")}

    def mean(targets, scores):
        return {"mean": scores.mean()}

    def aux(targets, predictions, aux_values):
        return {"aux": aux_values["x"].mean()}

    exact.intervals = mean.intervals = aux.intervals = True
    values = evaluate(metric_fns(["accuracy", exact, mean, aux]))
    assert values["accuracy/ci95_low"] < values["accuracy"] < values["accuracy/ci95_high"]
    binomial = 2.5 * scipy.stats.binom(40, values["accuracy"] / 100).ppf([0.025, 0.975])
    assert ends(values, "exact") == pytest.approx(binomial.tolist(), abs=2.6)  # One example.
    level = 2 * scipy.stats.norm.cdf(scipy.stats.t(39).ppf(0.975) * np.sqrt(40 / 39)) - 1
    theirs = scipy.stats.bootstrap(
        [SCORES], np.mean, n_resamples=1000, confidence_level=level, method="percentile", rng=0
    )
    for tag in ("mean", "aux"):
        assert ends(values, tag) == pytest.approx(tuple(theirs.confidence_interval))
    assert [tag for tag in values if "first" in tag] == ["first"]


def test_own_functions_that_cannot_be_resampled_keep_their_values(caplog):
    def by_position(targets, scores):
        return {"by_position": np.arange(40) @ scores}

    def unique(targets, scores):
        assert len(set(scores)) == len(scores)
        return {"unique": scores.mean()}

    def slow(targets, scores):
        calls.append(len(targets))
        return {"slow": scores.mean()}

    calls, by_position.intervals, unique.intervals = [], True, True
    values = evaluate(metric_fns([by_position, unique, slow]))
    for tag in ("by_position", "unique", "slow"):
        assert math.isfinite(values[tag])
        assert np.isnan(ends(values, tag)).all()
    assert "`by_position` gets no interval: it depends on the order" in caplog.text
    assert calls == [40]


def test_invalid_predictions_are_counted(caplog):
    targets, predictions = ["1", "2", "2", "1"], ["1 ", "3", "two", ""]
    values = evaluate(metric_fns(["f1", "matthews", "pearson"]), targets, predictions)
    assert (values["invalid_labels"], values["invalid_numbers"]) == (3, 2)
    assert "2 prediction(s) are no number, such as 'two'" in caplog.text
    assert "invalid_labels" not in evaluate(metric_fns("accuracy"), targets, predictions)
    assert evaluate(metric_fns("accuracy", "123"), targets, predictions)["invalid_labels"] == 2


def test_a_group_stands_for_its_metrics():
    values = evaluate(metric_fns(["squad", "squad_em"]))
    assert [tag for tag in values if "/" not in tag] == ["squad_em", "squad_f1"]


@pytest.mark.parametrize(
    ("name", "targets", "message"),
    [
        ("BLEU", ["a"], "Did you mean bleu"),
        ("spearman", ["1", "high", ""], "2 of 3 targets are none, such as 'high'"),
        ("f1/1", ["no", "yes"], "no evaluation target is that label.*'no', 'yes'"),
        ("wer", ["", " "], "every target is empty"),
    ],
)
def test_mistakes(name, targets, message):
    Scorer(["spearman", "f1/1", "wer"]).check_targets(["1", "2.5"])
    with pytest.raises(ValueError, match=message):
        Scorer([name]).check_targets(targets)


def test_the_terminal_shows_an_interval_beside_its_value(capsys):
    values = {"f1/yes": 80, "f1/yes/ci95_low": 70, "f1/yes/ci95_high": 88.5}
    values |= {"wer": 0, "wer/ci95_low": math.nan, "wer/ci95_high": math.nan}
    TerminalWriter(brief=True).write_scalars(5, values)
    assert capsys.readouterr().out == "step 5  f1/yes 80 [70, 88.5]  wer 0 [no interval]\n"
    reporter = Reporter(RunLogs(None, []))
    reporter.remember("inference_eval/dev", 5, {k: clu.values.Scalar(v) for k, v in values.items()})
    reporter.print_results()
    printed = capsys.readouterr().out
    assert "f1/yes  80 [70, 88.5]" in printed
    assert "ci95" not in printed


def test_the_terminal_shows_the_noise_scale_and_its_standard_error(capsys):
    values = {"gradient_noise/scale": 50, "gradient_noise/scale/stderr": 5, "gradient_noise/x": 1}
    TerminalWriter(brief=True).write_scalars(5, values)
    assert capsys.readouterr().out == "step 5  gradient_noise/scale 50 +- 5\n"
    reporter = Reporter(RunLogs(None, []))
    reporter.remember("train", 5, {k: clu.values.Scalar(v) for k, v in values.items()})
    reporter.print_results()
    assert "gradient_noise/scale  50 [40.2, 59.8]" in capsys.readouterr().out
