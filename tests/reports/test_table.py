import csv
import io
import json
import re

import markdown_it
import pytest
import scipy.stats

import t5x_metrics as tm
from t5x_metrics._src.reports.evaluations import System
from t5x_metrics._src.reports.sections import results_by_task
from t5x_metrics._src.runs.reading import StoredRun
from t5x_metrics._src.scoring.scorer import Scorer
from t5x_metrics.reports import table
from tests.reports.folders import append, evaluated, records_of, rows_of, scored

HOSTILE = [
    *["a|b", "a\\|b <i>x</i>", "a\\\\|<b>", "<img src=x onerror=y>", "[a](http://b.c)", "![a](b)"],
    *["`a` ``b", "*a* __b__ ~~c~~", "a\n\n# b", "www.1a.com", "a@b.com", "&lt; $x$", "\x1b[2Ja"],
    *["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", 'a";=1', "a,=1"],
]


@pytest.fixture
def runs(tmp_path):
    a, b = (
        evaluated(tmp_path / name, rows_of(n), task="dev") for name, n in [("a", 20), ("b", 30)]
    )
    return evaluated(a, rows_of(5), task="test", own=-2.5, lost="NaN"), b


def test_the_json_and_the_csv_have_the_same_entries(tmp_path, capsys):
    runs = [scored(tmp_path / str(seed), records_of(seed), ["accuracy", "wer"]) for seed in (0, 1)]
    capsys.readouterr()
    assert tm.cli.main(["table", *map(str, runs), "--format", "json"]) == 0
    entries = json.loads(capsys.readouterr().out)
    assert entries == table(runs) == table([tm.Results.open(runs[0]), runs[1]])
    right = sum(record["guess"] == record["label"] for record in records_of(0))
    low, high = scipy.stats.binomtest(right, 120).proportion_ci(method="wilson")
    numbers = {"value": right / 1.2, "low": 100 * low, "high": 100 * high, "examples": 120}
    names = {"run": str(runs[0]), "task": "dev", "metric": "accuracy", "better": "higher"}
    assert entries[0] == pytest.approx(names | numbers)
    assert [entry["better"] for entry in entries] == ["higher", "lower"] * 2
    assert "wer (lower is better)" in str(table(runs))
    assert tm.cli.main(["table", *map(str, runs), "--format", "csv"]) == 0
    rows = list(csv.DictReader(io.StringIO(capsys.readouterr().out)))
    assert rows == [{key: str(value) for key, value in entry.items()} for entry in entries]


def test_what_is_missing_or_unknown_is_not_made_up(runs):
    found = table(runs, names=["a", "b"])
    assert re.search(r"test +own +40 +-2.5 +not evaluated", str(found))
    entries = json.loads(found.as_format("json"), parse_constant=pytest.fail)
    assert [(entry["run"], entry["task"]) for entry in entries[-2:]] == [
        ("a", "test"),
        ("b", "dev"),
    ]
    own, lost = entries[2:4]
    assert (own["low"], own["high"], own["better"], lost["value"]) == (None, None, None, "NaN")
    assert '"own",-2.5,"","",40,""' in found.as_format("csv")


def test_other_examples_are_marked_in_every_format(tmp_path, runs, command):
    rows = rows_of(30)
    rows[3]["input"]["inputs_pretokenized"] = "another question"
    fewer, other = (
        evaluated(tmp_path / n, r, task="dev") for n, r in [("c", rows[:3]), ("d", rows)]
    )
    arguments = ["table", *runs, fewer, other, "--tasks", "dev", "--names", *"abcd"]
    assert re.search(
        r"40 / 40 / 3 / 40 +50 +75 +100 † +75 †", re.sub(r" \[.*?\]", "", command(*arguments))
    )
    for name in ("text", "markdown", "csv", "json"):
        assert "† On dev, d has other examples than a" in command(*arguments, "--format", name)


def test_no_two_runs_share_a_name(runs):
    found = table([*runs, runs[0], runs[1]], names=["m", "m", "m (2)", "m"], tasks="dev")
    assert len({entry["run"] for entry in found}) == 4
    assert [entry["value"] for entry in found] == [50, 75, 50, 75]
    assert len({entry["run"] for entry in table([runs[0], runs[0]])}) == 2


def test_slices_and_losses_are_shown_where_they_are_asked_for_or_all_there_is(tmp_path):
    run = scored(tmp_path / "a", records_of(0), slice_by=["topic"])
    for task in ("dev", "by_loss"):
        append(run / f"training_eval/{task}/metrics.jsonl", [{"step": 0, "loss": 2, "timing/x": 1}])

    def shown(**choice):
        return {(x["task"], x["metric"], x["examples"], x["better"]) for x in table(run, **choice)}

    assert shown() == {("by_loss", "loss", None, "lower"), ("dev", "accuracy", 120, "higher")}
    append(run / "training_eval/own/metrics.jsonl", [{"step": 0, "retrieval/ndcg": 0.5}])
    assert shown(tasks="own") == {("own", "retrieval/ndcg", None, None)}
    assert shown(metrics="accuracy/*law") == {("dev", "accuracy/topic=law", 40, "higher")}


def test_examples_that_any_run_was_trained_on_are_left_out_for_all(tmp_path):
    def run(name, right, seen, step=1):
        rows = [row | {"in_training": n in seen} for n, row in enumerate(rows_of(right))]
        logged = {tag: x.value for tag, x in Scorer("accuracy").score(rows).items()}
        return evaluated(tmp_path / name, rows[::step], task="dev", **logged)

    runs = [run("base", 8, ()), run("a", 10, range(5)), run("b", 30, range(10, 20), step=-1)]
    found = [(x["value"], x["examples"]) for x in table(runs, metrics="accuracy/*")]
    assert found == [(12, 25), (20, 25), (60, 25)]
    sections = results_by_task([System([StoredRun.open(each)]) for each in runs])
    row = sections["dev"].slices["in_training", "answer accuracy"]["false"]
    assert [(each.value, row.examples) for each in row.estimates.values()] == found
    assert len(table([runs[1], run("rest", 30, range(5, 40))])) == 2


def test_names_stay_text(tmp_path):
    run = evaluated(tmp_path / "a", rows_of(20), **dict.fromkeys(HOSTILE, 1))
    other = evaluated(tmp_path / "b", rows_of(20, 30))
    found = table([run] + [other] * len(HOSTILE), names=["plain_1/v2.5", *HOSTILE])

    markdown = found.as_format("markdown")
    assert "| plain_1/v2.5 |" in markdown
    tokens = markdown_it.MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline"}
    assert not any(re.search(r"www\.|@|://|\$", x.content) for x in inline if x.type == "text")
    kinds = [token.type for token in tokens]
    assert (kinds.count("th_open"), kinds.count("tr_open")) == (4 + len(HOSTILE), 2 + len(HOSTILE))
    assert "heading_open" not in kinds

    for delimiter in ",;\t":
        for row in csv.reader(io.StringIO(found.as_format("csv")), delimiter=delimiter):
            assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in row)
    assert "\x1b" not in "".join(map(found.as_format, ["text", "markdown", "csv", "json"]))
    assert "<img" not in found._repr_html_()
    assert [entry["metric"] for entry in json.loads(found.as_format("json"))][1:22] == HOSTILE


def test_mistakes(tmp_path, runs):
    (tmp_path / "new/train").mkdir(parents=True)
    for arguments, message in [
        ({"runs": []}, "at least one run"),
        ({"runs": [tmp_path / "new"]}, "new has no evaluation"),
        ({"runs": runs, "names": ["a"]}, "1 names for 2 runs"),
        ({"runs": runs, "tasks": ["dve"]}, "No task is called 'dve'. There are: dev, test"),
        ({"runs": runs, "metrics": []}, "list of metrics is empty"),
        ({"runs": [runs]}, "no lists of seeds"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            table(**arguments)
    with pytest.raises(ValueError, match="not 'html'"):
        table(runs).as_format("html")
