"""Starts real processes, on loopback, and never leaves one behind."""

import contextlib
import os
import pathlib
import socket
import subprocess
import sys
import time

ROOT = pathlib.Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "t5x_metrics"]


@contextlib.contextmanager
def started(arguments, devices=1, **options):
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": str(devices)} | options.pop("env", {})
    environment.pop("TF_CPP_MIN_LOG_LEVEL")  # The command must silence TensorFlow by itself.
    defaults = {"cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(
        list(map(str, arguments)), env=environment, **defaults | options
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process, status=0, timeout=400):
    output, _ = process.communicate(timeout=timeout)
    assert process.returncode == status, output
    return output


def run(arguments, status=0, **options):
    with started(arguments, **options) as process:
        return finish(process, status)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextlib.contextmanager
def cluster(arguments, count=2, **options):
    address = f"127.0.0.1:{free_port()}"
    shared = [*arguments, f"--coordinator_address={address}", f"--process_count={count}"]
    # The command turns it off by itself, and a script would hang in a cached program.
    options["env"] = {"JAX_ENABLE_COMPILATION_CACHE": "false"} | options.get("env", {})
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(started([*shared, f"--process_index={index}"], **options))
            for index in range(count)
        ]


def run_cluster(arguments, **options):
    with cluster(arguments, **options) as processes:
        return [finish(process) for process in processes]


def wait_until(condition, *processes, timeout=300, every=0.03):
    deadline = time.monotonic() + timeout
    while not condition():
        for process in processes:
            assert process.poll() is None, process.stdout.read()
        assert time.monotonic() < deadline, "timed out"
        time.sleep(every)


def last_logged_step(run_dir):
    path = pathlib.Path(run_dir, "train/metrics.jsonl")
    lines = path.read_text().split("\n")[:-1] if path.exists() else []
    return int(lines[-1].split(",")[0].split()[-1]) if lines else 0
