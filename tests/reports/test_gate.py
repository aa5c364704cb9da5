"""`compare --fail-if-worse`."""

import json
import re

import numpy as np
import pytest
import scipy.stats

import t5x_metrics as tm
from benchmarks import gate
from t5x_metrics._src.scoring.scorer import Scorer
from t5x_metrics.reports import WorseError, compare
from tests.reports.folders import append, evaluated, rows_of

TEXT = {"input_template": "{n}", "target_template": "{label}", "prediction_template": "{guess}"}


def answers(right, size=60):
    return [{"n": n, "label": "yes", "guess": "yes" if n < right else "nope"} for n in range(size)]


def scored(right, *metrics, size=60, **settings):
    return tm.score(tm.TextTask(answers(right, size), metrics=list(metrics), **TEXT, **settings))


def test_the_exit_status(tmp_path, command):
    good, near, bad = (evaluated(tmp_path / str(n), rows_of(n)) for n in (38, 35, 2))
    assert "Failed. B is worse" in command("compare", good, bad, "--fail-if-worse", status=3)
    assert "Failed" not in command("compare", good, bad)
    assert "Passed." in command("compare", bad, good, "--fail-if-worse")
    printed = command("compare", good, near, "--fail-if-worse")
    hidden = re.search(r"could hide a drop of\n.* accuracy +(.*)\n\nPassed", printed)[1]
    assert scipy.stats.binom(40, float(hidden) / 100).sf(5) >= 0.8  # Six losses would fail.
    assert float(hidden) < 25
    printed = command("compare", good, bad, "--fail-if-worse", "--json", status=3)
    worse = [{"task": "my-dev-000001", "metric": "accuracy"}]
    verdict = {"passed": False, "tests": 1, "worse": worse, "unjudged": []}
    assert json.loads(printed)["gate"] == verdict
    command("compare", good, bad, "--fail-if-worse", "--better", "accuracy=lower")


def test_more_tests_ask_for_more_evidence_and_could_hide_more(tmp_path):
    a, b = (evaluated(tmp_path / str(n), rows_of(n), task="first") for n in (30, 23))
    for number in range(3):
        for run in (a, b):
            evaluated(run, rows_of(30), task=f"other{number}")
    with pytest.raises(WorseError, match="on: first accuracy") as alone:
        compare(a, b, tasks="first", fail_if_worse=True)
    (one,), (four, *_) = (
        alone.value.comparison["results"],
        compare(a, b, fail_if_worse=True)["results"],
    )
    assert four["adjusted_p_value"] == pytest.approx(4 * scipy.stats.binomtest(0, 7).pvalue)
    assert four["could_hide"] > one["could_hide"] == one["detectable"]


def test_rounding_is_no_drop(tmp_path):
    def run(factor):
        rows = [row | {"score": row["score"] * factor} for row in rows_of(20)]
        return evaluated(tmp_path / str(factor), rows, log_likelihood=-19.5 * factor)

    base = run(1)
    assert compare(base, run(1 + 1e-7), fail_if_worse=True)["results"][1]["p_value"] < 0.001
    with pytest.raises(WorseError):
        compare(base, run(1.001), fail_if_worse=True)


def test_a_drop_on_one_slice_fails(tmp_path):
    def run(wrong):
        rows = answers(60)
        for row in rows:
            row |= {"part": row["n"] // 30, "guess": "no" if row["n"] in wrong else "yes"}
        return tm.score(tm.TextTask(rows, slice_by=["part"], **TEXT))

    a, b = run(range(12)), run(range(48, 60))
    with pytest.raises(WorseError, match=r"on: data accuracy/part=1\.$"):
        compare(a, b, fail_if_worse=True)
    assert compare(a, b, metrics="accuracy", fail_if_worse=True)["gate"]["tests"] == 1


def test_a_slice_too_small_to_test_is_judged_with_the_rest():
    rows = [row | {"part": row["n"] > 1} for row in answers(40)]
    run = tm.score(tm.TextTask(rows, slice_by=["part"], metrics=["accuracy", "wer"], **TEXT))
    assert compare(run, run, fail_if_worse=True)["gate"]["passed"]
    with pytest.raises(ValueError, match=r"accuracy/part=.*too few"):
        compare(run, run, metrics=["wer", "accuracy/*"], fail_if_worse=True)


def test_a_scorer_is_not_called_again_and_needs_a_direction():
    calls = []

    def length(row):
        calls.append(row)
        return len(row["prediction"])

    short, long = scored(50, length), scored(10, length)
    with pytest.raises(ValueError, match=r"data length: Its direction is not known.*--better"):
        compare(short, long, fail_if_worse=True)
    assert compare(short, long, better={"length": "higher"}, fail_if_worse=True)["gate"]["passed"]
    with pytest.raises(WorseError) as failure:
        compare(short, long, better={"length": "lower"}, fail_if_worse=True)
    (result,) = failure.value.comparison["results"]
    lengths = ([len(row["guess"]) for row in answers(right)] for right in (10, 50))
    assert result["interval"] == pytest.approx(
        scipy.stats.ttest_rel(*lengths).confidence_interval()
    )
    assert len(calls) == 120

    declared = tm.scorer(better="lower")(length)
    with pytest.raises(WorseError):
        compare(short, scored(10, declared), fail_if_worse=True)
    for better, message in [({"lenght": "lower"}, "No metric is called"), ({"length": "up"}, "up")]:
        with pytest.raises(ValueError, match=message):
            compare(short, long, better=better)


def test_a_pattern_turns_no_known_direction_around():
    good, bad = scored(50, "accuracy"), scored(10, "accuracy")
    with pytest.raises(WorseError):
        compare(good, bad, better={"*": "lower"}, fail_if_worse=True)
    assert compare(good, bad, better={"accuracy": "lower"}, fail_if_worse=True)["gate"]["passed"]


def test_a_function_of_the_whole_set_is_not_called_and_not_passed():
    calls = []

    def share(targets, predictions):
        calls.append(targets)
        return {"share": predictions.count("yes") / len(targets)}

    a, b = scored(50, "accuracy", share), scored(49, "accuracy", share)
    calls.clear()
    with pytest.raises(ValueError, match="data share: No interval or test"):
        compare(a, b, better={"share": "higher"}, fail_if_worse=True)
    assert compare(a, b, metrics=["accuracy"], fail_if_worse=True)["gate"]["passed"]
    assert not calls


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b: evaluated(a, rows_of(30), task="x"), "Only .*a has the task x"),
        (lambda a, b: evaluated(b, rows_of(30), task="x"), "Only .*b has the task x"),
        (lambda a, b: log(a, accuracy=75, squad_em=75), "Only one of the runs"),
        (lambda a, b: log(b, accuracy="NaN"), "not finite"),
        (lambda a, b: (b / "inference_eval/dev-000000.jsonl").unlink(), "no example rows of dev"),
        (lambda a, b: evaluated(b, rows_of(1, 1), task="dev"), "different examples"),
        (lambda a, b: [evaluated(x, rows_of(3, 6), task="few") for x in (a, b)], "few .*too few"),
        (lambda a, b: [by_loss(x) for x in (a, b)], "held_out: An evaluation by loss"),
    ],
)
def test_what_cannot_be_judged_does_not_pass(tmp_path, command, change, message):
    a, b = tmp_path / "a", tmp_path / "b"
    for run in (a, b):
        for task in ("dev", "test"):
            evaluated(run, rows_of(30), task=task)
    change(a, b)
    assert re.search(message, command("compare", a, b, "--fail-if-worse", status=1))
    assert "Passed." in command("compare", a, b, "--fail-if-worse", "--tasks", "te*")


def log(run, **values):
    append(run / "inference_eval/dev-metrics.jsonl", [{"step": 0, **values}])


def by_loss(run):
    append(run / "training_eval/held_out/metrics.jsonl", [{"step": 0, "loss": 1}])


def test_a_sure_drop_fails_whatever_else_is_missing(tmp_path):
    a, b = evaluated(tmp_path / "a", rows_of(38), extra=1), evaluated(tmp_path / "b", rows_of(2))
    with pytest.raises(WorseError, match=r"Not judged: .*extra: Only one"):
        compare(a, b, fail_if_worse=True)


def test_two_metrics_of_one_name_have_no_difference():
    @tm.scorer(name="accuracy", better="higher")
    def as_fraction(row):
        return row["prediction"] == row["target"]

    runs = scored(50, as_fraction), scored(10, "accuracy")
    assert compare(*runs)["results"][0]["difference"] is None
    assert "define it differently" in tm.reports.table(runs).notes[0]
    with pytest.raises(ValueError, match="define it differently"):
        compare(*runs, fail_if_worse=True)


def test_rows_need_no_target(tmp_path):
    def run(valid):
        rows = [{"n": n, "guess": "{}" if n < valid else "{"} for n in range(30)]
        text = TEXT | {"target_template": None}
        return tm.score(tm.TextTask(rows, metrics=["json_valid"], **text))

    a, b = run(28), run(5)
    with pytest.raises(WorseError, match="on: data json_valid"):
        compare(a, b, fail_if_worse=True)
    assert len(list(a["data"].wrong_rows())) == 2
    tm.reports.write_report([a, b], tmp_path / "report.html")
    assert "is better on 23 example(s)" in (tmp_path / "report.html").read_text()


def test_samples_are_tested_with_the_example_as_the_unit():
    rng = np.random.default_rng(0)
    ease = rng.random((80, 1))
    right = [rng.random((80, 4)) < ease * skill for skill in (1, 0.8)]

    def run(outcomes):
        rows = [
            {"n": n, "label": "7", "guess": ["7" if x else str(10 + i) for i, x in enumerate(own)]}
            for n, own in enumerate(outcomes)
        ]
        metrics = ["accuracy", "pass@2", "pass@4", "majority_accuracy", "f1"]
        return tm.score(tm.TextTask(rows, metrics=metrics, **TEXT))

    results = {each["metric"]: each for each in compare(*map(run, right))["results"]}
    counts = [own.sum(axis=1) for own in right]
    for tag, of_count in [
        ("accuracy", lambda c: 25 * c),
        ("pass@2", lambda c: 100 * (1 - (4 - c) * (3 - c) / 12)),
        ("majority_accuracy", lambda c: np.choose(c, [0, 25, 100, 100, 100])),
    ]:
        expected = scipy.stats.ttest_rel(*map(of_count, counts[::-1]))
        assert results[tag]["interval"] == pytest.approx(expected.confidence_interval())
        assert (results[tag]["examples"], results[tag]["better"]) == (80, "higher")
    changes = np.subtract(counts[1] > 0, counts[0] > 0, dtype=int)
    signs = scipy.stats.binomtest(int(sum(changes > 0)), int(sum(changes != 0)))
    assert results["pass@4"]["p_value"] == pytest.approx(signs.pvalue)
    assert results["f1"]["p_value"] is not None


def test_other_numbers_of_samples_are_noted():
    task = tm.TextTask(answers(40), **TEXT)
    twice = task.replace(prediction_template=["{guess}"] * 2)
    (note,) = compare(tm.score(task), tm.score(twice))["notes"]
    assert "the number of samples is 1 in predictions and 2 in" in note


def test_examples_that_either_run_was_trained_on_are_left_out_of_a_slice(tmp_path):
    def run(name, right, seen):
        rows = [row | {"in_training": n in seen} for n, row in enumerate(rows_of(right))]
        return evaluated(tmp_path / name, rows)

    whole, unseen = compare(run("a", 10, range(5)), run("b", 20, range(10, 20)))["results"]
    assert (whole["difference"], unseen["metric"]) == (25, "accuracy/in_training=false")
    assert (unseen["examples"], unseen["a"], unseen["difference"]) == (25, 20, 0)


def test_a_column_called_in_training_keeps_its_slices():
    rows = [row | {"in_training": row["n"] < 20} for row in answers(40)]
    run = tm.score(tm.TextTask(rows, slice_by=["in_training"], **TEXT))
    assert [each["examples"] for each in compare(run, run)["results"]] == [60, 40, 20]
    marked = (row | {"in_training": n == 59} for n, row in enumerate(run["data"].rows()))
    values = Scorer("accuracy", slice_by=["in_training"]).score(marked)
    assert values["examples/in_training=false"].value == 40
    assert values["examples_in_training"].value == 1


@pytest.mark.slow
def test_equal_systems_seldom_fail_over_twenty_metrics_and_a_true_drop_does():
    """`python -m benchmarks.gate` has more cases and trials."""
    case = gate.Case([1] * 40, kinds=["normal"])
    failed, by_plain_p, hidden = gate.simulate(case, 120)
    assert failed <= 5 < 25 < by_plain_p
    assert 65 <= gate.simulate(case, 40, hidden)[0] <= 95
