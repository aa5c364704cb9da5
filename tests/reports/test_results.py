"""`Results`: its values, rows and tables, and what other jobs may do to its folder."""

import gc
import json
import math
import os
import pathlib
import pickle
import shutil

import clu.values
import pytest
import scipy.stats

from t5x_metrics import Results, TextTask, score
from t5x_metrics._src.reports.results import results_of_job
from t5x_metrics.reports import compare, write_report
from tests.reports.folders import append, command, evaluated, records_of, rows_of, scored
from tests.reports.test_report import MARKUP, Page

FIXTURES = pathlib.Path(__file__).parents[1] / "fixtures"


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def temporary_results(right, template="{guess}"):
    rows = [{"n": n, "label": "yes", "guess": "yes" if n < right else "no"} for n in range(40)]
    templates = {"input_template": "{n}", "target_template": "{label}"}
    return score(TextTask(rows, name="dev", prediction_template=template, **templates))


def test_values_slices_and_wrong_rows(tmp_path):
    records = records_of(1)
    task = Results.open(scored(tmp_path / "a", records, slice_by="topic"))["dev"]
    wrong = [record["question"] for record in records if record["guess"] != record["label"]]
    for estimate, own in [
        (task["accuracy"], records),
        (task.slices["topic=law"]["accuracy"], records[:40]),
    ]:
        right = sum(record["question"] not in wrong for record in own)
        ends = scipy.stats.binomtest(right, len(own)).proportion_ci(method="wilson")
        expected = 100 * right / len(own), 100 * ends.low, 100 * ends.high, len(own)
        found = estimate.value, estimate.low, estimate.high, estimate.examples
        assert found == pytest.approx(expected)
    assert list(task) == list(task.slices["topic=art"]) == ["accuracy"]
    assert [row["prediction"] for row in task.rows()] == [record["guess"] for record in records]
    assert [row["input"]["inputs_pretokenized"] for row in task.wrong_rows()] == wrong


def test_wrong_rows_go_by_the_metric(tmp_path):
    pairs = [("1000", "1,000"), ("7", "7"), ("2", "3")]
    records = [{"question": "?", "label": label, "guess": guess} for label, guess in pairs]

    def wrong(metrics, *metric):
        folder = scored(tmp_path / f"{metrics}{len(metric)}", records, [metrics])
        return [row["prediction"] for row in Results.open(folder)["dev"].wrong_rows(*metric)]

    assert wrong("numeric_accuracy") == ["3"]
    assert wrong("f1") == wrong("wer", "accuracy") == ["1,000", "3"]
    with pytest.raises(ValueError, match="No metric of 'dev' calls an example right or wrong"):
        wrong("wer")
    own = Results.open(evaluated(tmp_path / "own", rows_of(10), task="dev", squad_em=0.25))["dev"]
    for metric, message in [
        ("squad_em", "its own way"),
        ("bleu", "must be one of"),
        ("greedy_accuracy", "`is_greedy`, which these rows lack"),
    ]:
        with pytest.raises(ValueError, match=message):
            own.wrong_rows(metric)


def test_what_is_missing_is_named_with_what_there_is(tmp_path):
    results = Results.open(scored(tmp_path / "a", records_of(1), slice_by="topic"))
    for mapping, message in [
        (results, "has no task 'x'. It has: 'dev'"),
        (results["dev"], "has no metric 'x'. It has: 'accuracy'"),
        (results["dev"].slices, "has no slice 'x'. It has: 'topic=art', 'topic=law'"),
    ]:
        with pytest.raises(KeyError, match=message):
            mapping["x"]
        assert "x" not in mapping


@pytest.mark.parametrize(
    "name", ["0.1", "0.1-finetune", "0.1-mixture", "0.2-decoder", "0.2-lora"], ids=str
)
def test_stored_runs(name):
    run = FIXTURES / f"run-{name}"
    for step, results in [(10, Results.open(run)), (5, Results.open(run, 5))]:
        assert results == Results.open(f"{run}@{step}")
        assert set(results) == {path.name for path in (run / "training_eval").iterdir()}
        for task, own in results.items():
            rows = lines_of(run / f"inference_eval/{task}-{step:06}.jsonl")
            answers = lines_of(run / f"inference_eval/{task}-metrics.jsonl")[step // 10 - 2]
            losses = lines_of(run / f"training_eval/{task}/metrics.jsonl")[step // 10 - 2]
            metric = list(answers)[1]
            assert (own[metric].value, own[metric].examples) == (answers[metric], len(rows))
            assert own["loss"].value == losses["loss"]
            assert own["token_accuracy"].value == losses["accuracy"]
            assert list(own.rows()) == rows


def test_predictions_have_rows_and_no_metrics(tmp_path):
    append(tmp_path / "new-predict.jsonl", rows := [{"prediction": "a"}, {"prediction": "b"}])
    results = Results.open(tmp_path)
    assert (dict(results["new"]), list(results["new"].rows()), results.step) == ({}, rows, None)
    assert str(results).split() == ["predictions", "examples", "new", "2"]
    with pytest.raises(ValueError, match="no targets"):
        results["new"].wrong_rows()
    evaluated(tmp_path, rows_of(10), task="new")
    assert len(list(Results.open(tmp_path)["new"].rows())) == 40
    assert list(results_of_job(tmp_path, "", predicted=["new"])["new"].rows()) == rows


def test_a_job_gives_only_what_it_computed_whatever_its_writers_stored(tmp_path):
    for task, step, right in [("dev", 1, 10), ("dev", 2, 20), ("other", 1, 30)]:
        evaluated(tmp_path, rows_of(right), step, task)
    logged = {"inference_eval/dev": 25, "training_eval/dev": 0.5, "training_eval/own": 0.25}
    summaries = {name: {"accuracy": clu.values.Scalar(x)} for name, x in logged.items()}
    results = results_of_job(tmp_path, "", 1, summaries)
    values = {task: {tag: x.value for tag, x in own.items()} for task, own in results.items()}
    assert values == {
        "dev": {"accuracy": 25, "training_eval/accuracy": 0.5},
        "own": {"accuracy": 0.25},
    }
    assert list(results["dev"].rows()) == rows_of(10)
    assert math.isnan(results["own"]["accuracy"].low)
    with pytest.raises(ValueError, match="no rows of 'own'"):
        results["own"].rows()


def test_rows_are_never_those_of_a_later_job(tmp_path, monkeypatch):
    first, second = records_of(1), records_of(2, right=0.9)
    monkeypatch.chdir(tmp_path)
    before = Results.open(scored(pathlib.Path("out"), first))
    begun = before["dev"].rows()
    guesses = [next(begun)["prediction"]]
    shutil.rmtree("out-data")
    after = Results.open(scored(pathlib.Path("out"), second))
    monkeypatch.chdir(FIXTURES)

    assert guesses + [row["prediction"] for row in begun] == [record["guess"] for record in first]
    assert [row["prediction"] for row in before["dev"].rows()] == [x["guess"] for x in first]
    expected = compare(tmp_path / "out/aside/1", tmp_path / "out")["results"]
    assert compare(before, after)["results"] == expected
    assert expected[0]["difference"] > 10
    shutil.rmtree(tmp_path / "out/aside")
    with pytest.raises(ValueError, match="removed or written again"):
        next(before["dev"].rows())


def test_a_temporary_folder_lasts_as_long_as_anything_needs_it():
    results = temporary_results(10)
    folder, rows, copy = results.folder, results["dev"].rows(), pickle.loads(pickle.dumps(results))
    del results
    gc.collect()
    assert [row["prediction"] for row in rows] == ["yes"] * 10 + ["no"] * 30
    assert not os.path.exists(folder)
    assert copy["dev"]["accuracy"].value == 25
    with pytest.raises(ValueError, match="removed or written again"):
        next(copy["dev"].rows())


def test_compare_and_the_report_name_temporary_results(tmp_path):
    a, b = temporary_results(10), temporary_results(30, "{guess} ")
    comparison = compare(a, [b])
    assert comparison["results"][0]["difference"] == 50
    assert str(comparison).startswith("A: predictions, step 0\nB: predictions (2), step 0\n")
    write_report([a, b], tmp_path / "report.html")
    text = Page(tmp_path / "report.html").text
    assert "predictions (2) minus predictions" in text
    assert "PREDICTION_TEMPLATE '{guess}' '{guess} '" in text
    assert a.folder not in text
    write_report(a, tmp_path / "report.html")
    with pytest.raises(TypeError, match="not a TaskResults"):
        compare(a["dev"], b)


def test_they_print_as_the_commands_do_and_show_as_tables(tmp_path, capsys):
    def marked(seed):
        return [record | {"topic": MARKUP + record["topic"]} for record in records_of(seed)]

    append(tmp_path / "dev.jsonl", marked(1))
    macros = {"EVAL_FILE": tmp_path / "dev.jsonl", "EVAL_OUTPUT_DIR": tmp_path / "a"}
    macros |= {"INPUT_TEMPLATE": "{question}", "TARGET_TEMPLATE": "{label}"}
    macros |= {"PREDICTION_TEMPLATE": "{guess}", "SLICE_BY": "topic"}
    command("score", "--gin_file=score.gin", *(f"--gin.{k}={v}" for k, v in macros.items()))
    a = Results.open(tmp_path / "a")
    assert f"\n{a}\n" in capsys.readouterr().out
    b = Results.open(scored(tmp_path / "b", marked(2)))
    command("compare", a.folder, b.folder)
    assert capsys.readouterr().out == f"{compare(a, b)}\n"

    for shown in (a, a["dev"], compare(a, b)):
        (tmp_path / "cell.html").write_text(shown._repr_html_())
        page = Page(tmp_path / "cell.html")
        assert {tag for tag, _ in page.elements} == {
            "div",
            "table",
            "thead",
            "tbody",
            "tr",
            "th",
            "td",
        }
        assert page.text.split() == str(shown).split()
        assert f"topic={MARKUP}law" in page.text
