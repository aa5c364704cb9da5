"""What users wrote and stored with a release must keep working."""

import shutil

import numpy as np
import pytest

from t5x_metrics import models, reports
from tests import api, logs
from tests.processes import ROOT

FIXTURES = ROOT / "tests/fixtures"


def test_the_public_interface_is_the_pinned_one():
    pinned, current = set(api.PINNED.read_text().splitlines()), set(api.pinned_lines())
    assert not pinned - current, "Released programs may use these. Only extend them compatibly."
    assert not current - pinned, "If users need these, pin them with `python -m tests.api`."


def test_the_reference_is_current():
    assert api.REFERENCE.read_text() == api.reference(), "Run `python -m tests.api`."


@pytest.fixture
def stored(tmp_path):
    """A run that release 0.1 made from stored_run.gin, and saved inside a logging window."""
    return shutil.copytree(FIXTURES / "run-0.1", tmp_path / "run")


def test_a_stored_run_resumes_to_where_it_went_then(command, stored):
    before = logs.rows(stored)
    printed = command("train", f"--gin_file={stored}/config.gin", f"--gin.MODEL_DIR={stored}")
    assert "Resuming from step 10." in printed
    assert "read again" not in printed
    rows = logs.rows(stored)
    assert rows[:2] == before[:2]
    then = logs.without_timing(logs.read_jsonl(FIXTURES / "run-0.1-unbroken.jsonl"))
    for row, expected in zip(rows, then, strict=True):
        assert {tag: row[tag] for tag in expected} == pytest.approx(expected, rel=1e-4)
    assert [step for step, _ in logs.curve(stored / "train", "loss")] == [4, 8, 12, 16]


def test_a_stored_run_is_loaded_compared_and_reported(stored, tmp_path):
    table = models.load_variables(stored)["params"]["token_embedder"]["embedding"]
    assert np.shape(table) == (259, models.load_config(stored).emb_dim)
    first, last = logs.read_jsonl(stored / "inference_eval/pets-metrics.jsonl")
    results = {r["metric"]: r for r in reports.compare(f"{stored}@5", stored)["results"]}
    change = results["log_likelihood"]
    assert change["difference"] == pytest.approx(last["log_likelihood"] - first["log_likelihood"])
    assert change["interval"][0] < change["difference"] < change["interval"][1]
    reports.write_report([stored], tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert all(
        part in page for part in ("image/svg+xml", "log_likelihood", "it barks", "TRAIN_STEPS")
    )
