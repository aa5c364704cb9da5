"""Real signals to real processes. T5X_METRICS_KILLS sets how many kills a run must survive."""

import os
import random
import signal
import sys
import time

import pytest

from tests import logs, processes
from tests.cli.test_commands import assert_same_parameters
from tests.processes import COMMAND, last_logged_step, wait_until

pytestmark = pytest.mark.slow
KILLS = int(os.environ.get("T5X_METRICS_KILLS", "3"))
STEPS = 40 * KILLS + 55


def train(folder):
    return [
        *["train", "--gin_file=tests/tiny.gin", f"--gin.MODEL_DIR={folder}"],
        *[f"--gin.TRAIN_STEPS={STEPS}", "--gin.DROPOUT_RATE=0.1", "--gin.STATS_PERIOD=7"],
        *["--gin.EVAL_PERIOD=45", "--gin.CHECKPOINT_PERIOD=20"],
    ]


def signalling_itself(name, part_of_path, folder):
    return [sys.executable, "-m", "tests.signal_at", name, part_of_path, *train(folder)]


def kill_inside_the_save(folder, step, file):
    checkpoint = f"checkpoints/{step}"
    processes.run(signalling_itself("SIGKILL", f"{checkpoint}/{file}", folder), -signal.SIGKILL)
    assert any((folder / checkpoint).iterdir())
    assert not (folder / checkpoint / "progress.json").exists()


def kill_at_any_moment_before(folder, step, rng):
    """Should this process be slow to kill, the run kills itself as it starts to save `step`."""
    logged = step - rng.randrange(10, 30)
    with processes.started(signalling_itself("SIGKILL", f"checkpoints/{step}", folder)) as process:
        wait_until(lambda: last_logged_step(folder) >= logged or process.poll() is not None)
        time.sleep(rng.uniform(0, 0.05))
        process.kill()
        processes.finish(process, -signal.SIGKILL)


@pytest.mark.thorough
def test_a_run_that_is_killed_again_and_again_equals_an_unbroken_one(tmp_path):
    unbroken, killed = tmp_path / "unbroken", tmp_path / "killed"
    processes.run([*COMMAND, *train(unbroken)])
    rng = random.Random(0)
    for kill in range(KILLS):
        step = 40 * (kill + 1)
        if kill % 3 == 0:  # The data's position is written, and the arrays are not.
            kill_inside_the_save(killed, step, "state")
        elif kill % 3 == 1:  # All is written but the file that makes it count.
            kill_inside_the_save(killed, step, "progress.json")
            assert (killed / f"checkpoints/{step}/state").is_dir()
        else:
            kill_at_any_moment_before(killed, step, rng)
    # A preemption, for once with notice.
    preempted = signalling_itself("SIGTERM", f"checkpoints/{40 * KILLS + 20}", killed)
    assert "Interrupted at step" in processes.run(preempted, 128 + signal.SIGTERM)
    printed = processes.run([*COMMAND, *train(killed)])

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
    example_rows = [
        {p.name: p.read_text() for p in run.glob("inference_eval/*.jsonl")}
        for run in (killed, unbroken)
    ]
    assert example_rows[0]
    assert example_rows[0] == example_rows[1]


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
