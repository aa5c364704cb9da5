"""Commands in a real pipeline, whose other end goes away."""

import contextlib
import os
import re
import signal
import subprocess
import sys

import pytest

from tests import logs, processes
from tests.cli.test_files import evaluating, folder, inferring, results  # noqa: F401
from tests.processes import COMMAND, last_logged_step, wait_until

pytestmark = pytest.mark.slow


def endless_training(run):
    flags = ["--gin.TRAIN_STEPS=10000000", "--gin.STATS_PERIOD=20", "--gin.EVAL_BATCHES=None"]
    flags += ["--gin.CHECKPOINT_PERIOD=None", f"--gin.MODEL_DIR={run}"]
    return [*COMMAND, "train", "--gin_file=examples/own_model.gin", *flags]


@contextlib.contextmanager
def piped(arguments, reader):
    """As a shell starts `arguments | reader`: in one new process group."""
    with processes.started(arguments, stderr=subprocess.PIPE, process_group=0) as process:
        options = {"stdin": process.stdout, "process_group": process.pid}
        with processes.started(reader, stdout=subprocess.DEVNULL, **options):
            process.stdout.close()
            yield process


def test_ctrl_c_to_train_and_tee_saves(tmp_path):
    with piped(endless_training(tmp_path / "run"), ["tee", tmp_path / "log"]) as process:
        wait_until(lambda: last_logged_step(tmp_path / "run"), process)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(timeout=100) == 130
        assert "\nStopping once the work so far is saved." in process.stderr.read()
    (step,) = logs.saved_steps(tmp_path / "run")
    assert 0 <= step - last_logged_step(tmp_path / "run") < 20


def test_train_into_head_saves(tmp_path):
    with piped(endless_training(tmp_path), ["head", "-3"]) as process:
        assert process.wait(timeout=200) == 141
        assert "\nThe output was closed." in process.stderr.read()
    (step,) = logs.saved_steps(tmp_path)
    assert 0 <= step - last_logged_step(tmp_path) < 20


def test_infer_stops_at_a_closed_pipe_and_goes_on_from_its_journal(command, folder, tmp_path):  # noqa: F811
    command(*inferring(folder, tmp_path / "unbroken"))
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "w") as pipe, contextlib.redirect_stderr(pipe):
        command(*inferring(folder, tmp_path / "stopped"), status=141)
    assert re.search(
        r"Resuming after \d+ of 200", command(*inferring(folder, tmp_path / "stopped"))
    )
    assert results(tmp_path / "stopped") == results(tmp_path / "unbroken")


def test_a_hangup_stops_eval_with_its_journal_kept(folder, tmp_path):  # noqa: F811
    hanging_up = [sys.executable, "-m", "tests.signal_at", "SIGHUP", "unfinished/"]
    assert "SIGHUP: stopping" in processes.run([*hanging_up, *evaluating(folder, tmp_path)], 129)
    (journal,) = tmp_path.glob("unfinished/*")
    assert len(logs.read_jsonl(journal)) > 1
