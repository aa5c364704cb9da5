"""Runs a command that signals itself at an exact moment: as it first touches a certain path.

    python -m tests.signal_at SIGKILL checkpoints/20/progress.json train --gin_file=...

Python's audit hooks see a file just before it is opened, made or renamed.
"""

import os
import runpy
import signal
import sys


def signal_at(number, part_of_path):
    sent = False

    def hook(event, arguments):
        nonlocal sent
        if sent or event not in ("open", "os.mkdir", "os.rename"):
            return
        if any(part_of_path in str(argument) for argument in arguments[:2]):
            sent = True
            os.kill(os.getpid(), number)

    sys.addaudithook(hook)


if __name__ == "__main__":
    signal_at(signal.Signals[sys.argv[1]], sys.argv[2])
    del sys.argv[1:3]
    runpy.run_module("t5x_metrics", run_name="__main__")
