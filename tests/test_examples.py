"""The examples of vision and retrieval, against scikit-learn and NumPy."""

import numpy as np
import pytest
from sklearn.metrics import jaccard_score, ndcg_score

import t5x_metrics as tm
from examples import dual_encoder, segmentation

pytestmark = pytest.mark.slow


def report_of(run):
    page = run.parent / "report.html"
    tm.reports.write_report([run], page)
    return page.read_text()


def test_the_segmenter_has_the_whole_sets_iou(tmp_path):
    pixels, predictions, labels = segmentation.main(tmp_path / "run", 4, 2, test_images=64)
    kept = labels != segmentation.UNLABELLED
    iou = jaccard_score(labels[kept], np.asarray(predictions)[kept], average="macro")
    assert pixels["value"]["iou"] == pytest.approx(iou)
    assert 0 < pixels["stderr"]["iou"] < 0.05
    page = report_of(tmp_path / "run")
    assert all(part in page for part in ("pixels/iou", "Confusion matrix", "ROC", "Reliability"))


@pytest.mark.thorough
def test_the_dual_encoder_has_the_same_ndcg_in_the_trainer_and_in_a_loop(tmp_path):
    found, scores = dual_encoder.main(tmp_path / "run", 60, corpus_size=200)
    assert found["value"]["ndcg"] == pytest.approx(ndcg_score(np.eye(200), scores, k=10))
    assert found["value"]["ndcg"] > 0.3  # Chance gives 0.02.
    logged = tm.Results.open(tmp_path / "run")["corpus"]["retrieval/ndcg"]
    assert logged.value == pytest.approx(found["value"]["ndcg"])
    assert "Precision and recall" in report_of(tmp_path / "run")
