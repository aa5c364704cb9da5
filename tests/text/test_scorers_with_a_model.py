"""Scorers in `evaluate` and during training."""

import os
import signal
import threading

import pytest

import t5x_metrics as tm
from tests import processes, tiny_text
from tests.text.test_row_scorers import MODULE, Judge

pytestmark = pytest.mark.slow
ROWS = [{"id": n, "inputs": a, "targets": b} for n, (a, b) in enumerate(tiny_text.pairs(32))]
SMALL = {"max_decode_length": 4, "task_feature_lengths": {"inputs": 8, "targets": 4}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny_text.write_checkpoint(tmp_path_factory.mktemp("scorers") / "t5")


def test_an_evaluation_stops_at_once_and_goes_on_from_the_finished_rows(model, tmp_path):
    def judge(row):
        number = row["columns"]["id"]
        if number >= 25 and noted.outage.exists():
            if number == 26:
                os.kill(os.getpid(), signal.SIGINT)
            return released.wait(60)
        return noted(row)

    noted, released, loaded = Judge(tmp_path), threading.Event(), tm.models.load(model)
    task = tm.TextTask(ROWS, metrics=[judge], scorer_concurrency=2, **SMALL)
    noted.outage.touch()
    with pytest.raises(KeyboardInterrupt):
        tm.evaluate(loaded, task, tmp_path / "out")
    released.set()
    noted.outage.unlink()
    rows = list(tm.evaluate(loaded, task, tmp_path / "out")["data"].rows())
    assert noted.take_calls() == list(range(32))
    assert all(row["metrics"]["judge"] == len(row["prediction"]) for row in rows)
    assert not (tmp_path / "out" / "unfinished").exists()


def test_a_run_goes_on_from_the_finished_rows_and_keeps_the_best_by_a_scorer(
    model, tmp_path, caplog
):
    judge, run = Judge(tmp_path), tmp_path / "run"
    dev = tm.TextTask(ROWS, "dev", metrics=[tm.scorer(better="lower")(judge)], **SMALL)
    train = tm.TextTask([{"inputs": "red", "targets": "cat"}] * 8)
    settings = {"train_steps": 2, "keep_best": ("dev", "judge"), "eval_period": 2}
    judge.outage.touch()
    with pytest.raises(ConnectionError):
        tm.finetune(model, train, run, dev, **settings)
    judge.outage.unlink()
    tm.finetune(model, train, run, dev, **settings)
    evaluations = len(list(run.glob("inference_eval/dev-0*.jsonl")))
    assert judge.take_calls() == sorted([*range(32)] * evaluations)
    assert not (run / "unfinished").exists()
    assert "not compared" not in caplog.text
    other = dev.replace(metrics=[tm.scorer(better="lower", name="judge")(lambda row: 0)])
    tm.finetune(model, train, run, other, **settings | {"train_steps": 4})
    assert "not compared with those up to there, by `keep_best`" in caplog.text


@pytest.mark.thorough
def test_of_two_processes_one_scores_with_no_loss_to_a_kill_and_no_stall_alarm(model, tmp_path):
    (tmp_path / "my_judge.py").write_text(MODULE)
    lines = [f"{row['id']},{row['inputs']},{row['targets']}\n" for row in ROWS]
    (tmp_path / "dev.csv").write_text("id,inputs,targets\n" + "".join(lines))
    (tmp_path / "judge.gin").write_text(
        "from __gin__ import dynamic_registration\nimport my_judge\nMETRICS = [@my_judge.judge]\n"
    )
    command = [*processes.COMMAND, "eval", "--gin_file=eval.gin", f"--gin.CHECKPOINT_PATH={model}"]
    command += [f"--gin_file={tmp_path}/judge.gin", f"--gin.EVAL_FILE={tmp_path}/dev.csv"]
    command += [f"--gin.EVAL_OUTPUT_DIR={tmp_path}/out", "--gin.SCORER_CONCURRENCY=4"]
    command += ["--gin.MAX_DECODE_LENGTH=4"]
    env = {"PYTHONPATH": f"{tmp_path}:{processes.ROOT}"}
    with processes.cluster(command, env=env | {"SIGNAL": "9"}) as (first, _):
        processes.finish(first, -signal.SIGKILL)
    slowly = ["--gin.SCORER_CONCURRENCY=1", "--stall_timeout=25"]  # For seven rows of 5 seconds.
    processes.run_cluster([*command, *slowly], env=env | {"SECONDS_A_CALL": "5"})
    assert Judge(tmp_path).take_calls() == list(range(32))
    assert tm.Results.open(tmp_path / "out")["dev"]["judge"].value == 15.5
