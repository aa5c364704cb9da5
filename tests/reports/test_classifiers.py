"""Curves and confusion matrices, from a metric through the logs to the report."""

import html
import json
import pickle
import re

import clu.values
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import sklearn.calibration
import sklearn.metrics as sk

import t5x_metrics as tm
from t5x_metrics._src.loop.reporter import Reporter
from t5x_metrics._src.metrics import plots
from t5x_metrics._src.runs.logs import RunLogs, roll_back

RNG = np.random.default_rng(0)
LABELS = RNG.random(2000) < 0.3
LOGITS = np.float32(RNG.normal(size=2000) + 2 * LABELS - 1)
NAMES = ["<script>alert(1)</script>", "$\\frac{", "{{ 7 * 7 }}\x1b[2J"]
Pets = tm.ConfusionMatrix.with_classes(NAMES)


def stored(folder):
    return [json.loads(line) for line in (folder / "plots.jsonl").read_text().splitlines()]


def report(*runs):
    tm.reports.write_report(list(runs), runs[0] / "report.html")
    return (runs[0] / "report.html").read_text()


@pytest.fixture(scope="module")
def own_loop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    spam, pets = tm.Running(tm.BinaryClassification), tm.Running(Pets)
    spam.update(logits=LOGITS, labels=LABELS)
    pets.update(predictions=[0, 1, 1, 2], labels=[0, 0, 1, 1])
    values = {"<b>spam": spam.metrics().compute_value(), "pets": pets.metrics().compute_value()}
    logger = tm.create_logger(folder)
    tm.write_values(logger, 5, values)
    logger.close()
    return folder


@pytest.mark.slow
def test_the_stored_plots_are_small_and_true(own_loop):
    (row,) = stored(own_loop)
    assert (own_loop / "plots.jsonl").stat().st_size < 3500
    roc, precision = row["<b>spam/auroc"], row["<b>spam/average_precision"]
    for plot, score in [(roc, sk.roc_auc_score), (precision, sk.average_precision_score)]:
        assert plot["value"] == pytest.approx(score(LABELS, LOGITS))
        assert sk.auc(plot["x"], plot["y"]) == pytest.approx(plot["value"], abs=2e-3)
    observed, predicted = sklearn.calibration.calibration_curve(
        LABELS, 1 / (1 + np.exp(-LOGITS)), n_bins=10
    )
    reliability = row["<b>spam/brier"]
    np.testing.assert_allclose(
        [reliability["x"], reliability["y"]], [predicted, observed], atol=1e-4
    )
    assert row["<b>spam/accuracy"]["rows"] == sk.confusion_matrix(LABELS, LOGITS > 0).tolist()
    assert row["pets/accuracy"]["rows"] == [[1, 1, 0], [0, 1, 1], [0, 0, 0]]


@pytest.mark.slow
def test_the_report_draws_them_and_names_stay_text(own_loop):
    section = report(own_loop).partition("<h2>Classifiers")[2].partition("<h2>")[0]
    drawn = re.findall(r'alt="([^"]+) of &lt;b&gt;spam/', section)
    assert drawn == ["ROC", "Precision and recall", "Reliability"]
    assert section.count('<table class="matrix">') == 2
    assert not re.search("<script|<b>|\x1b", section)
    assert all(name.replace("\x1b", "\\x1b") in html.unescape(section) for name in NAMES)


def test_of_many_classes_those_in_the_most_mistakes_are_kept():
    matrix = 5 * np.eye(1000)
    matrix[700, 900] = 3
    plot = pickle.loads(pickle.dumps(plots.with_matrix(0.5, matrix))).plot
    assert plot["classes"] == [*map(str, range(29)), "700", "900", None]
    assert (plot["rows"][29][30], plot["rows"][31][31]) == (3, 5 * 969)
    assert np.sum(plot["rows"]) == matrix.sum()


class Guesser:
    def get_initial_variables(self, rng, input_shapes, input_types):
        return {"params": {"w": jnp.zeros(3)}}

    def loss_fn(self, params, batch, dropout_rng):
        logits = jnp.broadcast_to(params["w"], (len(batch["y"]), 3))
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, batch["y"]).mean()
        return loss, {"pets": Pets.from_model_output(logits=logits, labels=batch["y"])}


@pytest.mark.slow
def test_a_run_logs_them_at_each_step_and_forgets_them_with_it(tmp_path):
    batches = [{"y": np.int32([0, 1, 1, 2, 1, 1, 1, 1])}] * 2
    trainer = tm.Trainer(Guesser(), optimizer=optax.sgd(1.0))
    tm.train(trainer, batches, 2, model_dir=tmp_path, eval_batches={"dev": batches}, eval_period=1)
    rows = {row["step"]: row["pets/accuracy"] for row in stored(tmp_path / "training_eval/dev")}
    assert rows[2]["rows"] == [[0, 2, 0], [0, 12, 0], [0, 2, 0]]
    page = report(tmp_path)
    assert "<h3>dev</h3>" in page.partition("<h2>Classifiers")[2]
    assert "<td>pets/iou</td>" in page.partition("<h2>Curves")[0]

    roll_back(tmp_path / "training_eval", 1)
    assert max(row["step"] for row in stored(tmp_path / "training_eval/dev")) == 1


def test_the_terminal_shows_the_parts_of_an_evaluations_metric(capsys):
    values = {"seg/iou": 0.5, "seg/iou/stderr": 0.1, "seg/class_iou/cat": 1, "x/auroc_bound": 0}
    writer, reporter = tm.TerminalWriter(brief=True), Reporter(RunLogs(None, []))
    writer.write_scalars(5, values)
    writer.write_scalars(5, {f"training_eval/dev/{tag}": x for tag, x in values.items()})
    assert capsys.readouterr().out == "step 5  training_eval/dev  seg/iou 0.5 +- 0.1\n"
    for collection in ("train", "training_eval/dev"):
        reporter.remember(collection, 5, {k: clu.values.Scalar(v) for k, v in values.items()})
    reporter.print_results()
    (row,) = [line for line in capsys.readouterr().out.splitlines() if "/" in line]
    assert " ".join(row.split()) == "training_eval/dev seg/iou 0.5 [0.304, 0.696]"
