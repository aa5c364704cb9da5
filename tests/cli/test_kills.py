"""Real signals to real processes. T5X_METRICS_KILLS sets how many kills a run must survive."""

import os
import random
import signal
import time

from tests import logs, processes
from tests.cli.test_commands import assert_same_parameters
from tests.processes import COMMAND, last_logged_step, wait_until

KILLS = int(os.environ.get("T5X_METRICS_KILLS", "2"))
STEPS = 100 * KILLS + 150


def train(folder):
    return [
        *[*COMMAND, "train", "--gin_file=tests/tiny.gin", f"--gin.MODEL_DIR={folder}"],
        *[f"--gin.TRAIN_STEPS={STEPS}", "--gin.DROPOUT_RATE=0.1", "--gin.STATS_PERIOD=7"],
        *["--gin.EVAL_PERIOD=45", "--gin.CHECKPOINT_PERIOD=20"],
    ]


def test_a_run_that_is_killed_again_and_again_equals_an_unbroken_one(tmp_path):
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    processes.run(train(unbroken))
    rng, torn_saves = random.Random(0), 0
    for kill in range(KILLS + 1):
        with processes.started(train(killed)) as process:
            step = 100 * kill + rng.randrange(10, 80)
            if kill % 3 == 1:  # In the middle of a save.
                folder = killed / f"checkpoints/{(step // 20 + 2) * 20}"
                wait_until(folder.exists, process, every=0.002)
                time.sleep(rng.uniform(0, 0.01))
            else:
                wait_until(lambda step=step: last_logged_step(killed) >= step, process)
                time.sleep(rng.uniform(0, 0.05))
            if kill == KILLS:  # A preemption, for once with notice.
                process.terminate()
                assert "Interrupted at step" in processes.finish(process, 128 + signal.SIGTERM)
            else:
                process.kill()
                processes.finish(process, -signal.SIGKILL)
        torn_saves += any(not (f / "progress.json").exists() for f in killed.glob("checkpoints/*"))
    printed = processes.run(train(killed))
    print(f"{KILLS} kills, of which {torn_saves} tore a save")

    assert torn_saves
    assert "Resuming from step" in printed
    assert "read again" not in printed
    assert_same_parameters(killed, unbroken)
    assert logs.saved_steps(killed) == logs.saved_steps(unbroken)
    for collection in ("train", "training_eval/copy", "inference_eval/upper"):
        ours, theirs = (
            logs.without_timing(logs.rows(run, collection)) for run in (killed, unbroken)
        )
        assert ours == theirs
        tag = "mean_score" if collection.startswith("inference") else "loss"
        assert logs.curve(killed / collection, tag) == logs.curve(unbroken / collection, tag)
    seqios = [
        {p.name: p.read_text() for p in run.glob("inference_eval/*.jsonl")}
        for run in (killed, unbroken)
    ]
    assert seqios[0] == seqios[1]


def test_a_second_run_is_refused_and_ctrl_c_saves(tmp_path):
    arguments = [
        *COMMAND,
        "train",
        "--gin_file=examples/own_model.gin",
        f"--gin.MODEL_DIR={tmp_path}",
    ]
    arguments += ["--gin.TRAIN_STEPS=10000000", "--gin.STATS_PERIOD=1000"]
    with processes.started(arguments) as process:
        wait_until(lambda: last_logged_step(tmp_path), process)
        process.send_signal(signal.SIGSTOP)  # It holds the folder, but writes nothing.
        os.waitpid(process.pid, os.WUNTRACED)
        before = logs.contents(tmp_path)
        assert "Another run is training" in processes.run(
            [*arguments, "--gin.LEARNING_RATE=1.0"], status=1
        )
        assert logs.contents(tmp_path) == before
        process.send_signal(signal.SIGCONT)
        process.send_signal(signal.SIGINT)
        printed = processes.finish(process, 130)
    assert f"Interrupted at step {logs.saved_steps(tmp_path)[-1]}." in printed
    assert "Traceback" not in printed
