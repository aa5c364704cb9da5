import base64
import html.parser
import re
import sys

import matplotlib.textpath
import numpy as np
import pytest

from t5x_metrics._src.reports import curves
from t5x_metrics._src.runs.reading import StoredRun
from t5x_metrics.reports import write_report
from tests import processes
from tests.reports.folders import append, command, evaluated, records_of, rows_of, scored

MARKUP = '<script>alert("é")</script> {{ 7 * 7 }} $\\frac$ &amp;'


class Page(html.parser.HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.elements, self._texts = [], []
        self.feed(path.read_text("utf-8"))
        self.text = " ".join(" ".join(self._texts).split())

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))

    def handle_data(self, data):
        self._texts.append(data)


def test_two_runs(tmp_path):
    for name, right in [("a", 20), ("<b>", 30)]:
        rows = rows_of(right)
        rows[39].update(input={"inputs_pretokenized": MARKUP}, prediction="")
        rows[38].update(prediction="yes indeed")
        logged = {"accuracy/ci95_low": 1, "accuracy/ci95_high": 99} if name == "a" else {}
        run = evaluated(tmp_path / name, rows, 2, "<i>", **logged)
        (run / "config.gin").write_text(f"RANDOM_SEED = 0\nINPUT_TEMPLATE = \\\n    '{name}'\n")
        timing = {"timing/seconds": 4, "timing/data_seconds": 1}
        append(run / "train/metrics.jsonl", [{"step": 1, MARKUP: 2, "text": "hello", **timing}])
        append(run / "train/metrics.jsonl", [{"step": 2, MARKUP: "NaN", **timing}])
        append(run / "train/metrics.jsonl", [{"step": 3, "timing/evaluate_seconds": 2}])
    command("report", tmp_path / "a", tmp_path / "<b>", "--output", tmp_path / "new/report.html")
    page = Page(tmp_path / "new/report.html")

    # One interval is logged, and the other comes from the rows: Wilson's.
    ends = re.search(r"accuracy 50 \[1, 99\] 75 \[(\S+), (\S+)\]", page.text).groups()
    assert list(map(float, ends)) == pytest.approx([59.81, 85.81])
    assert re.search(r"<i> answer accuracy \+25 \[\S+, \S+\] 0.00", page.text)
    assert (
        "steps 6.0 s (60%) waiting for data 2.0 s (20%) compiling 0.0 s (0%) evaluating 2.0 s"
        in page.text
    )
    assert f"score {MARKUP} yes (empty) -39 question 37 yes no -37" in page.text
    assert "INPUT_TEMPLATE 'a' '<b>' 1 bindings in common RANDOM_SEED 0" in page.text
    assert "script" not in {tag for tag, _ in page.elements}
    assert f"{MARKUP} by step" in [attributes.get("alt") for _, attributes in page.elements]
    addresses = [v for _, own in page.elements for k, v in own.items() if k in ("src", "href")]
    assert {address.split(";")[0] for address in addresses} == {"data:image/svg+xml"}


def test_runs_that_lack_a_part_or_share_no_examples(tmp_path):
    append(tmp_path / "loss/training_eval/dev/metrics.jsonl", [{"step": 3, "loss": 1.25}])
    (tmp_path / "new/train").mkdir(parents=True)
    runs = [evaluated(tmp_path / "all", rows_of(9, 9)), evaluated(tmp_path / "less", rows_of(5, 8))]
    write_report([*runs, tmp_path / "loss", tmp_path / "new"], tmp_path / "report.html")
    text = Page(tmp_path / "report.html").text
    for expected in [
        "answer accuracy 100 [70.09, 100]",
        "Every prediction is right.",
        "evaluated on different examples",
        "loss (loss evaluation) 1.25",
        "new not evaluated",
        "No training was logged",
    ]:
        assert expected in text
    with pytest.raises(ValueError, match="is a folder"):
        write_report(runs, tmp_path)


def test_only_a_report_is_replaced_and_only_by_html(tmp_path):
    run, page = evaluated(tmp_path / "run", rows_of(9)), tmp_path / "index.html"
    with pytest.raises(ValueError, match=r"is HTML.*r\.html"):
        write_report(run, tmp_path / "r.md")
    page.write_text(mine := "<!doctype html>\n<h1>Run report</h1>")
    with pytest.raises(ValueError, match="no report of t5x_metrics"):
        write_report(run, page)
    assert (page.read_text(), set(tmp_path.iterdir())) == (mine, {run, page})
    page.write_text("")
    write_report(run, page)
    write_report(evaluated(tmp_path / "other", rows_of(30)), page)
    assert "accuracy 75" in Page(page).text


def test_nothing_is_shown_that_no_one_named(tmp_path):
    def run(seed):
        hidden = {"email": f"private{seed}@example.org", "user": {"name": "Al", "phone": "private"}}
        records = [record | hidden for record in records_of(seed)]
        template = "{question} by {user.name}"
        folder = scored(tmp_path / str(seed), records, input_template=template, id_column="id")
        (folder / "config.gin").write_text(
            f"api_key = 'private{seed}'\nTOKEN = 'private'\nmine.Model.key = 'private'\n"
            f"BATCH_SIZE = {seed}\n"
        )
        return folder

    passed_through = [row | {"input": {"inputs": [7], "email": "private"}} for row in rows_of(9)]
    runs = [run(1), run(2), evaluated(tmp_path / "seqio", passed_through)]
    write_report(runs, tmp_path / "report.html")
    assert not re.search("private|email|phone|api_key", (tmp_path / "report.html").read_text())
    text = Page(tmp_path / "report.html").text
    assert re.search(r"question (\d+) by Al id: \1 ", text)
    assert "BATCH_SIZE 1 2" in text


def test_control_characters_are_spelt_out_everywhere(tmp_path, capsys):
    odd = "x\x1b[2J\x07\u202e"
    for seed in (1, 2):
        records = [r | {odd: odd * (r["id"] < 2)} for r in records_of(seed)]
        scored(tmp_path / f"{odd}{seed}", records, slice_by=[odd])
    runs = [tmp_path / f"{odd}{seed}" for seed in (1, 2)]
    append(runs[0] / "train/metrics.jsonl", [{"step": 1, odd: 2}])
    command("report", *runs, "--output", tmp_path / "report.html")
    command("compare", *runs)
    for text in (tmp_path / "report.html").read_text(), capsys.readouterr().out:
        assert not set("\x1b\x07\u202e") & set(text)
        assert r"=x\x1b[2J\x07\u202e: With so few" in text


def test_a_capped_evaluation_says_so(tmp_path, capsys):
    counts = {"examples/evaluated": 40, "examples/available": 3080}
    a, b = (evaluated(tmp_path / str(n), rows_of(n), **counts) for n in (20, 30))
    by_loss = {"step": 0, "loss": 1, "examples/evaluated": 8}
    append(a / "training_eval/endless/metrics.jsonl", [by_loss])
    command("compare", a, b)
    (row,) = re.findall("my-dev.*", capsys.readouterr().out)
    assert row.endswith(" 40 of 3080")
    write_report([a, b], tmp_path / "report.html")
    text = Page(tmp_path / "report.html").text
    assert text.count("40 of 3080") == 3
    assert "8 of more examples" in text


def test_rows_with_only_scores_or_only_predictions(tmp_path, capsys):
    def without(field, rows):
        return [{key: value for key, value in row.items() if key != field} for row in rows]

    def write(name, rows, **metrics):
        append(tmp_path / name / "inference_eval/dev-metrics.jsonl", [{"step": 0, **metrics}])
        append(tmp_path / name / "inference_eval/dev-000000.jsonl", rows)
        return tmp_path / name

    both = write("both", rows_of(30), wer=25, log_likelihood=-19.5)
    only_scored = write("scored", without("prediction", rows_of(20)), log_likelihood=-19.5)
    predicted = write("predicted", without("score", rows_of(20)), wer=50)
    write_report([both, only_scored, predicted], tmp_path / "report.html")
    text = Page(tmp_path / "report.html").text
    assert re.search(r"wer lower is better 25 \[\S+ \S+\] 50 \[", text)
    assert "dev log_likelihood 0 [0, 0] 1.0000" in text
    assert re.search(r"dev wer \+25 \[\S+ \S+\] 0.00", text)
    assert "input target score question 39 yes -39 question 38 yes -38" in text
    assert "input target prediction question 20 yes no question 21" in text

    command("compare", only_scored, predicted)
    printed = capsys.readouterr().out
    assert "dev log_likelihood, dev wer: Only one of the runs logged it." in printed
    assert "dev wer: Lower is better." in printed


def test_a_long_log_is_thinned_and_keeps_its_spikes(tmp_path):
    losses = {777: 50, 9000: "NaN"}
    append(tmp_path / "train/metrics.jsonl", [{"step": 0, "weight_rms/w": 1}])
    append(
        tmp_path / "train/metrics.jsonl",
        [{"step": s, "loss": losses.get(s, 2)} for s in range(10_001)],
    )
    drawn, _ = curves.training_curves(StoredRun.open(tmp_path))
    (loss,) = drawn.values()
    assert 300 < len(loss.steps) <= 400
    assert (np.median(loss.values), loss.values.min(), loss.high.max()) == (2, 2, 50)
    assert loss.steps[loss.high.argmax()] == pytest.approx(777, abs=25)
    assert loss.not_finite == pytest.approx([9000], abs=25)


@pytest.mark.parametrize("value", [0.001, -0.0003, 2.5, -45_678.9])
def test_a_flat_curves_labels_are_not_cut_short(value):
    values = np.full(3, value)
    curve = curves.Curve(np.arange(3), values, values, values, np.zeros(0))
    svg = base64.b64decode(curves.chart([("red", curve)]).partition(",")[2]).decode()
    labels = re.findall(r'text-anchor: end[^>]* x="([\d.]+)"[^>]*>([^<]+)<', svg)
    assert len(labels) > 2
    for end, text in labels:
        assert matplotlib.textpath.TextPath((0, 0), text, 9.5).get_extents().x1 <= float(end)


def test_the_commands_import_no_heavy_library_that_they_do_not_use(tmp_path):
    script = (
        "import sys\n"
        "from tests.reports.folders import command\n"
        f"command('compare', *[{str(evaluated(tmp_path, rows_of(30)))!r}] * 2)\n"
        "assert not {'matplotlib', 'nltk', 'sacrebleu', 'sklearn'} & set(sys.modules)\n"
        f"command('report', {str(tmp_path)!r}, '--output', {str(tmp_path / 'report.html')!r})\n"
        "assert not {'jax', 'tensorflow'} & set(sys.modules)"
    )
    processes.run([sys.executable, "-c", script])
