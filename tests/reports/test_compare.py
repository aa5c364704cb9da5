import json
import math
import re

import pytest
import scipy.stats

import t5x_metrics as tm
from t5x_metrics import tasks
from t5x_metrics.reports import compare
from tests import tiny_tasks
from tests.reports.folders import command, evaluated, rows_of
from tests.tasks.test_evaluator import Echo


def by_metric(a, b):
    return {result["metric"]: result for result in compare(a, b)["results"]}


@pytest.mark.slow
def test_on_the_files_that_seqio_writes(tmp_path):
    class Mute(Echo):
        def predict_batch(self, params, batch):
            return 0 * super().predict_batch(params, batch)

    (tmp_path / "dev.csv").write_text("inputs,targets\n>é,é\n>b,b\n>c,c\n>d,e\n")
    metrics = ["f1", "log_likelihood", tiny_tasks.exact]
    task = tasks.file_task(tiny_tasks.VOCABULARY, eval_file=tmp_path / "dev.csv", metrics=metrics)
    for step, model in enumerate([Mute(), Echo()]):
        tasks.TaskEvaluator(task, model, tmp_path, batch_size=4)(tm.TrainState(0, {}), step)
    results = by_metric(f"{tmp_path}@0", tmp_path)
    differences = {"f1": 75, "invalid_labels": -3, "log_likelihood": 0, "exact": 75}
    differences["cut_predictions"] = 0
    assert results["f1"]["coverage"] == {"evaluated": 4, "available": 4}
    assert {tag: result["difference"] for tag, result in results.items()} == differences
    assert results["f1"]["p_value"] >= 2 / 2**4
    assert results["log_likelihood"]["p_value"] == 1
    assert "task's own function" in results["exact"]["note"]
    assert "no difference can be significant" in results["f1"]["note"]


def test_the_table_and_the_json(tmp_path, capsys):
    a = evaluated(tmp_path / "a", rows_of(24), pearson="NaN", extra=1)
    b = evaluated(tmp_path / "b", rows_of(30)[::-1], step=7, task="renamed", pearson=5)
    command("compare", a, b, "--json")
    printed = json.loads(capsys.readouterr().out, parse_constant=pytest.fail)
    assert (printed["format_version"], printed["b"]) == (1, {"run": str(b), "step": 7})
    accuracy, pearson, extra = printed["results"]
    assert [accuracy[key] for key in ("task", "a", "b", "difference")] == [
        "my-dev-000001",
        60,
        75,
        15,
    ]
    exact = 100 * scipy.stats.binomtest(6, 40).proportion_ci().high
    assert 0 < accuracy["interval"][0] < 15 < accuracy["interval"][1] == pytest.approx(exact, 1e-3)
    assert accuracy["p_value"] == pytest.approx(2 / 2**6, abs=0.006)
    assert (pearson["a"], pearson["p_value"], extra["b"]) == ("NaN", None, None)
    command("compare", a, "--json", b)
    assert json.loads(capsys.readouterr().out) == printed
    command("compare", a, b)
    table = capsys.readouterr().out
    assert re.search(r"accuracy +60 +75 +\+15 +\[1.183, 29.84\] +0.03", table)
    assert "extra: Only one of the runs logged it." in table


def test_perplexities_of_two_tokenisers_get_no_difference(tmp_path):
    def run(name, tokens):
        rows = [row | {"scored_tokens": tokens} for row in rows_of(20)]
        return evaluated(tmp_path / name, rows, perplexity=math.exp(19.5 / tokens))

    a = run("a", 4)
    other, same = (by_metric(a, run(*b))["perplexity"] for b in [("b", 5), ("c", 4)])
    assert "different tokens" in other["note"]
    assert other["difference"] is other["interval"] is other["p_value"] is None
    assert (same["difference"], same["interval"], same["p_value"]) == (0, [0, 0], 1)
    assert "same on every resample" in same["note"]


def test_a_metric_with_our_name_and_another_definition_gets_no_interval(tmp_path):
    a = evaluated(tmp_path / "a", rows_of(20), squad_em=0.5, spearman=3)
    b = evaluated(tmp_path / "b", rows_of(30), squad_em=0.75, spearman=4)
    results = by_metric(a, b)
    assert results["squad_em"]["difference"] == 0.25
    for tag in ("squad_em", "spearman"):
        assert results[tag]["interval"] is results[tag]["p_value"] is None
        assert "do not give the logged value" in results[tag]["note"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda rows: rows.pop(), "the first has 40 and the second 39"),
        (lambda rows: rows[2].update(target="no"), "lacks example 3 .*'question 2'"),
        (lambda rows: rows[2]["input"].update(inputs_pretokenized="question 1"), "lacks example 3"),
    ],
)
def test_different_examples_are_refused(tmp_path, change, message):
    change(rows := rows_of(30))
    with pytest.raises(ValueError, match=f"different examples.*{message}"):
        compare(evaluated(tmp_path / "a", rows_of(30)), evaluated(tmp_path / "b", rows))


def test_steps_tasks_and_a_half_written_line(tmp_path):
    run = tmp_path / "run@home"
    for step, right in [(1_000_000, 30), (100, 10)]:
        evaluated(run, rows_of(right), step, "dev")
    evaluated(run, rows_of(5), 100, "other")
    with (run / "inference_eval/dev-metrics.jsonl").open("a") as file:
        file.write('{"step": 2000000, "accu')
    comparison = compare(f"{run}@100", run)
    assert [result["difference"] for result in comparison["results"]] == [50]
    assert comparison["notes"] == [f"Only {run}@100 has the task other."]
    with pytest.raises(ValueError, match=r"not evaluated at step 5.*\[100, 1000000\]"):
        compare(f"{run}@5", run)


def test_mistakes(tmp_path):
    run, other = evaluated(tmp_path / "a", rows_of(30), task="dev"), tmp_path / "b"

    def refused(message):
        with pytest.raises(ValueError, match=message):
            compare(run, other)

    refused("b does not exist")
    (other / "train").mkdir(parents=True)
    refused("b has no inference evaluation")
    for task in ("x", "y"):
        evaluated(other, rows_of(30), task=task)
    refused("share no task")
    evaluated(other, rows_of(30), task="dev")
    (other / "inference_eval/dev-000000.jsonl").unlink()
    refused("no example rows of dev at step 0")
    (other / "inference_eval/dev-000000.jsonl").write_text("{\n{}\n")
    refused("line 1, is not a JSON object")
    (other / "run.json").write_text('{"format_version": 99}')
    refused("format version 99")
