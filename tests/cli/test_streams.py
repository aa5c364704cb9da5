"""Results go to stdout, and all else to stderr."""

import os
import pty
import subprocess
import sys

import gin

from t5x_metrics import cli
from tests import processes

PROGRAM = """
import time
from t5x_metrics._src.base import console
with console.progress("working", 2) as update:
    update(1)
    console.print_line("ours")
    print("the user's")
    console.print_note("a note")
    time.sleep(0.3)
"""


def test_a_redirected_table_has_no_warning_or_note(tmp_path, capsys):
    (tmp_path / "dev.csv").write_text("targets,predictions\na,a\nb,a\n")
    flags = [f"--gin.EVAL_FILE={tmp_path}/dev.csv", f"--gin.EVAL_OUTPUT_DIR={tmp_path}/out"]
    gin.clear_config()
    assert cli.main(["score", "--gin_file=score.gin", "--gin.TRAIN_STEPS=3", *flags]) == 0
    gin.clear_config()
    printed = capsys.readouterr()
    assert printed.out.split()[:2] == ["results", "metric"]
    for note in ("warning: TRAIN_STEPS", "Read 2 rows"):
        assert note in printed.err
        assert note not in printed.out


def test_a_bar_on_the_terminal_leaves_a_redirected_stdout_alone():
    ours, theirs = pty.openpty()
    options = {"stdout": subprocess.PIPE, "stderr": theirs, "env": {"TERM": "xterm"}}
    assert processes.run([sys.executable, "-c", PROGRAM], **options) == "ours\nthe user's\n"
    shown = os.read(ours, 2**16).decode()
    os.close(ours), os.close(theirs)
    assert "working" in shown
    assert "a note" in shown
