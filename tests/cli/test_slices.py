"""SLICE_BY, CLUSTER_BY and ID_COLUMN reach the scorer of each command."""

import pytest

from t5x_metrics import reports
from tests import logs, tiny_decoder
from tests.reports.folders import append
from tests.reports.test_report import Page


@pytest.mark.slow
def test_train_eval_and_score_group_their_examples(command, tmp_path):
    file = tmp_path / "dev.jsonl"
    records = [{"id": i, "x": "ab"[i % 2], "y": "cd"[i % 2], "page": i // 2} for i in range(12)]
    append(file, records)
    shared = [f"--gin.EVAL_FILE={file}", "--gin.TARGET_TEMPLATE={y}", "--gin.BATCH_SIZE=4"]
    shared += ["--gin.SLICE_BY=['x']", "--gin.CLUSTER_BY=page", "--gin.ID_COLUMN=id"]
    model = tiny_decoder.write_checkpoint(tmp_path / "model")
    trained, evaluated, scored = (tmp_path / name for name in ("train", "eval", "score"))
    command(
        *["train", "--gin_file=finetune.gin", f"--gin.INITIAL_CHECKPOINT_PATH={model}", *shared],
        *[f"--gin.TRAIN_FILE={file}", f"--gin.MODEL_DIR={trained}", "--gin.INPUT_TEMPLATE={x}"],
        *["--gin.TRAIN_STEPS=40", "--gin.EVAL_PERIOD=20", "--gin.CHECKPOINT_PERIOD=20"],
        *["--gin.LEARNING_RATE=0.03", "--gin.train.keep_best=('dev', 'accuracy/x=a')"],
    )
    command(
        *["eval", "--gin_file=eval.gin", f"--gin.CHECKPOINT_PATH={model}", *shared],
        *["--gin.INPUT_TEMPLATE={x}{x}", f"--gin.EVAL_OUTPUT_DIR={evaluated}"],
    )
    command(
        *["score", "--gin_file=score.gin", "--gin.PREDICTION_TEMPLATE={y}", *shared],
        *["--gin.INPUT_TEMPLATE={x}", f"--gin.EVAL_OUTPUT_DIR={scored}"],
    )
    for run in (trained, evaluated, scored):
        logged = logs.read_jsonl(run / "inference_eval/dev/metrics.jsonl")[-1]
        assert logged["examples/x=a"] == 6
        # Six pages, all right or all wrong, say as little as six examples.
        assert logged["accuracy/ci95_high"] - logged["accuracy/ci95_low"] == pytest.approx(
            39.03, abs=0.01
        )
    comparison = reports.compare(evaluated, trained)
    assert "paired by the column 'id'" in comparison["notes"][0]
    assert comparison["results"][0]["p_value"] == pytest.approx(2 / 2**6)
    reports.write_report(trained, tmp_path / "report.html")
    assert "(kept) dev: answer accuracy/x=a 100" in Page(tmp_path / "report.html").text
