"""Times a process from its start, with its peak memory. Needs Linux."""

import os
import re
import statistics
import subprocess
import time
from typing import NamedTuple


class Run(NamedTuple):
    seconds: float
    megabytes: float
    printed: str


def run(arguments, environment=None, until=None):
    """Times it to its exit, or to the first line that matches `until`."""
    environment = os.environ | {"PYTHONUNBUFFERED": "1"} | (environment or {})
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    start, end, printed = time.perf_counter(), None, ""
    with subprocess.Popen(arguments, env=environment, **options) as process:
        for line in process.stdout:
            printed += line
            if until and end is None and re.search(until, line):
                end = time.perf_counter()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0 and (end or not until), printed
    return Run((end or time.perf_counter()) - start, usage.ru_maxrss / 1024, printed)


def show_runs(runs_by_name):
    """Each has one run for each round. The last is the peer."""
    *_, peer = runs_by_name.values()
    for name, runs in runs_by_name.items():
        seconds = statistics.median(each.seconds for each in runs)
        line = f"  {name}: {seconds:.2f} s, at most {max(each.megabytes for each in runs):.0f} MB"
        if runs is not peer:
            gains = [theirs.seconds / ours.seconds for ours, theirs in zip(runs, peer, strict=True)]
            line += f", {statistics.median(gains):.2f} times as fast"
            line += f" ({min(gains):.2f} to {max(gains):.2f})"
        print(line, flush=True)
