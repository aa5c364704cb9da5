"""Breaks a training run again and again, and compares its end with that of an unbroken run.

Run it from the repository, on Linux, with:  python -m benchmarks.faults --faults=200 --seed=0

The seed draws the faults and what each aims at. Where one lands depends on timing too, so the table
counts what the run was doing then. A run that finishes is compared, and a new one takes the
remaining faults. After a failure, the run's folder and its output are kept.
"""

import argparse
import collections
import contextlib
import gc
import importlib
import itertools
import logging
import os
import pathlib
import random
import shutil
import signal
import sys
import tempfile
import time

import jax

from benchmarks.fault_disk import disk_at
from benchmarks.fault_job import Failure, Job, call_in_fork
from benchmarks.fault_results import TensorBoard, require_same, results_of
from t5x_metrics._src.base.console import format_table
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.runs.checkpoints import saved_steps

SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP]
TO_PROCESS = {f"{number.name} to the process": number for number in SIGNALS}
TO_GROUP = {f"{number.name} to the group": number for number in SIGNALS}
CLOSED = {"closed pipe": signal.SIGPIPE, "closed terminal": signal.SIGHUP}
BRIEFLY_FULL, FULL, FULL_AND_KILLED = "disk full for a moment", "disk full", "disk full, SIGKILL"
SHORT_NOTICE = "SIGTERM, SIGKILL"
WEIGHTS = dict.fromkeys([*TO_PROCESS, *TO_GROUP, *CLOSED, SHORT_NOTICE], 1) | {
    "SIGKILL to the process": 3,
    BRIEFLY_FULL: 4,
    FULL: 1,
    FULL_AND_KILLED: 1,
}
AIMS = {"starting": 1, "restoring": 1, "training": 5, "evaluating": 4, "saving": 4}
CHECKPOINT_PERIOD = 40


def write_inputs(folder):
    def write_model_and_files():
        from tests import tiny_text

        tiny_text.write_checkpoint(folder / "model")
        tiny_text.write_csv(folder / "train.csv", tiny_text.pairs(500))
        tiny_text.write_csv(folder / "dev.csv", tiny_text.pairs(48, seed=1))

    call_in_fork(write_model_and_files)


def command(inputs, run, steps):
    """No period divides another, so that checkpoints fall inside logging windows."""
    macros = {
        "INITIAL_CHECKPOINT_PATH": inputs / "model",
        "TRAIN_FILE": inputs / "train.csv",
        "EVAL_FILE": inputs / "dev.csv",
        "MODEL_DIR": run,
        "METRICS": ["accuracy", "log_likelihood"],
        "TASK_FEATURE_LENGTHS": {"inputs": 32, "targets": 16},
        "DROPOUT_RATE": 0.1,
        "LEARNING_RATE": 0.01,
        "TRAIN_STEPS": steps,
        "STATS_PERIOD": 3,
        "EVAL_PERIOD": 29,
        "CHECKPOINT_PERIOD": CHECKPOINT_PERIOD,
    }
    return ["train", "--gin_file=finetune.gin", *(f"--gin.{k}={v}" for k, v in macros.items())]


def run_unbroken(folder, steps):
    """It also fills the compilation cache, and shows which modules a start needs."""
    modules = folder / "modules"

    def list_modules():
        modules.write_text("\n".join(sys.modules))

    arguments = command(folder, folder / "unbroken", steps)
    with Job(arguments, folder / "unbroken.log", at_exit=list_modules) as job:
        job.wait_until()
    if job.status != 0:
        raise Failure(f"The unbroken run ended with status {job.status}.")
    for name in modules.read_text().splitlines():
        with contextlib.suppress(ImportError):  # Some have a name that no file has.
            importlib.import_module(name)
    gc.freeze()  # Else each fork would go through all of their objects, and so copy them.
    return results_of(folder / "unbroken", folder / "arrays")


class Harness:
    """Draws the faults, and counts them by kind and by what the run was doing."""

    def __init__(self, folder, disk, flags):
        self._folder, self._disk, self._flags = folder, disk, flags
        self._draw = random.Random(flags.seed)
        self._run, self._log = folder / "disk/run", folder / "run.log"
        self.counts = collections.Counter()
        self.resumes = 0

    def complete_a_run(self, unbroken):
        live = TensorBoard(self._run, purges=True)
        self._log.write_text("")
        while not self._start_and_break():
            live.reload()
        require_same(results_of(self._run, self._folder / "arrays"), unbroken, "The run")
        events = {name: value for name, value in unbroken.items() if "TensorBoard" in name}
        require_same(live.values(), events, "A TensorBoard that ran all along")
        self.resumes += self._log.read_text(errors="replace").count("Resuming from step")
        shutil.rmtree(self._run)

    def _start_and_break(self):
        """Returns whether the run has finished."""
        arguments = command(self._folder, self._run, self._flags.steps)
        kind = self._draw_kind()
        allowed = {0}
        with Job(arguments, self._log, on_terminal=kind == "closed terminal") as job:
            while kind and self._wait_for_a_moment(job):
                doing = job.activity.describe()
                self.counts[kind, doing] += 1
                with open(self._log, "a") as log:
                    print(f"== {kind}, while {doing} at step {job.activity['step']}", file=log)
                if kind not in (BRIEFLY_FULL, FULL, FULL_AND_KILLED):
                    allowed |= self._interrupt(job, kind, may_fail=1 in allowed)
                    break
                allowed |= self._fill_the_disk(job, kind)
                kind = self._draw_kind(unless="closed terminal")
            job.wait_until()
        if job.status not in allowed:
            raise Failure(f"The run ended with status {job.status}, not one of {sorted(allowed)}.")
        return job.status == 0

    def _draw_kind(self, unless=None):
        if self.counts.total() == self._flags.faults:
            return None
        return self._choose({kind: weight for kind, weight in WEIGHTS.items() if kind != unless})

    def _choose(self, weights):
        (chosen,) = self._draw.choices(list(weights), list(weights.values()))
        return chosen

    def _wait_for_a_moment(self, job):
        """Returns whether the job still runs."""
        activity, aim = job.activity, self._choose(AIMS)
        fraction, repeats = self._draw.random(), self._draw.randint(1, 2)
        if aim == "starting":
            return job.wait_for_seconds(0.1 + fraction)
        if aim == "restoring":
            job.wait_until(lambda: activity["resuming began"] >= repeats)
            return job.wait_for_seconds(0.1 * fraction**3)
        if aim == "training":
            steps = activity["stepping ended"] + 1 + int(fraction * CHECKPOINT_PERIOD)
            return job.wait_until(lambda: activity["stepping ended"] >= steps)
        begun = activity[f"{aim} began"] + repeats
        job.wait_until(lambda: activity[f"{aim} began"] >= begun)
        return job.wait_for_seconds(0.4 * fraction**2)

    def _interrupt(self, job, kind, may_fail):
        """Returns the exit statuses that are right. With notice, no step may be lost."""
        if kind == SHORT_NOTICE:
            os.kill(job.pid, signal.SIGTERM)
            if job.wait_for_seconds(0.5 * self._draw.random()):
                os.kill(job.pid, signal.SIGKILL)
            return {128 + signal.SIGTERM, -signal.SIGTERM, -signal.SIGKILL}
        number = (TO_PROCESS | TO_GROUP | CLOSED)[kind]
        step = job.activity["step"]
        is_in_loop = job.activity.is_in("looping")
        if kind in CLOSED:
            job.close_output()
        else:
            (os.killpg if kind in TO_GROUP else os.kill)(job.pid, number)
        is_in_loop = is_in_loop and job.activity.is_in("running")
        job.wait_until()
        if number == signal.SIGKILL:
            return {-number}
        latest = max(saved_steps(to_path(self._run / "checkpoints")), default=0)
        if latest < step and not (may_fail and job.status == 1):
            raise Failure(f"After {kind} at step {step}, the latest checkpoint is {latest}.")
        if is_in_loop and latest < self._flags.steps:
            return {128 + number}
        return {128 + number, -number, 128 + signal.SIGPIPE}

    def _fill_the_disk(self, job, kind):
        """Returns the exit statuses that are right. A run may go on, or end with an error."""
        seconds = 0.5 * self._draw.random() ** 2
        self._disk.fill(job.pid, self._draw)
        try:
            if kind == FULL:
                job.wait_until()
            elif job.wait_for_seconds(seconds) and kind == FULL_AND_KILLED:
                os.kill(job.pid, signal.SIGKILL)
                job.wait_until()
                return {1, -signal.SIGKILL}
        finally:
            self._disk.empty(job.pid)
        return {1}


def print_counts(counts):
    columns = [*AIMS, "ending"]
    rows = {kind: [counts[kind, doing] for doing in columns] for kind in WEIGHTS}
    rows["all"] = [sum(column) for column in zip(*rows.values(), strict=True)]
    cells = [[kind, *map(str, [*row, sum(row)])] for kind, row in rows.items()]
    print(format_table(["fault", *columns, "all"], cells))


def break_runs(folder, flags):
    write_inputs(folder)
    unbroken = run_unbroken(folder, flags.steps)
    started = time.monotonic()
    with disk_at(folder / "disk", flags.disk) as disk:
        print(f"Seed {flags.seed}, runs of {flags.steps} steps, {disk.description}.")
        harness = Harness(folder, disk, flags)
        try:
            for runs in itertools.count(1):
                harness.complete_a_run(unbroken)
                faults, seconds = harness.counts.total(), time.monotonic() - started
                print(f"Run {runs} is the same. {faults} faults in {seconds:.0f} s.", flush=True)
                if faults == flags.faults:
                    break
        except Failure:
            shutil.copytree(folder / "disk", folder / "failed")
            raise
        finally:
            print_counts(harness.counts)
    print(f"{harness.resumes} starts resumed from a checkpoint.")
    print(f"{faults} faults changed none of {len(unbroken)} arrays, curves and files.")


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.faults", description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--steps", type=int, default=400, help="of one run")
    parser.add_argument("--disk", choices=["tmpfs", "limit"], default="tmpfs")
    flags = parser.parse_args()
    folder = pathlib.Path(tempfile.mkdtemp(prefix="faults-"))
    os.environ["XDG_CACHE_HOME"] = str(folder / "cache")
    logging.getLogger("tensorboard").disabled = True  # It remarks on each rollback.
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    try:
        break_runs(folder, flags)
    except Failure as failure:
        return f"{failure} See {folder}."
    shutil.rmtree(folder)
    return 0


if __name__ == "__main__":
    sys.exit(main())
