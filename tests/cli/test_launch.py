import os
import pathlib
import shutil
import sys

import pytest

from t5x_metrics._src.cli.launch import _must_ask_for_huge_pages
from tests.processes import COMMAND, run

SCRIPT = shutil.which("t5x-metrics", path=pathlib.Path(sys.executable).parent)
HUGE = "glibc.malloc.hugetlb=1" if _must_ask_for_huge_pages() else None
# Python imports it at each start, before anything of ours.
SITE = "import os; print('Started with', os.environ.get('GLIBC_TUNABLES'), flush=True)"


@pytest.mark.parametrize(
    ("start", "users_setting", "expected"),
    [
        ([*COMMAND, "train"], None, HUGE),
        ([SCRIPT, "eval"], None, HUGE),
        ([*COMMAND, "train"], "", ""),
        ([*COMMAND, "compare"], None, None),
        ([sys.executable, "-m", "trace", "-l", "--module", "t5x_metrics", "train"], None, None),
    ],
    ids=["module", "script", "turned off", "no model", "under a tool"],
)
def test_a_command_that_runs_a_model_asks_for_huge_pages(
    start, users_setting, expected, tmp_path, monkeypatch
):
    if start[0] is None:
        pytest.skip("The package is not installed.")
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    if users_setting is not None:
        monkeypatch.setenv("GLIBC_TUNABLES", users_setting)
    (tmp_path / "sitecustomize.py").write_text(SITE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    printed = run([*start, "--help"])
    assert [line for line in printed.splitlines() if "Started" in line][-1].endswith(f" {expected}")
    assert printed.count("usage:") == 1
