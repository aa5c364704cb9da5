"""Times whole processes, from start to exit, with their peak memory. Needs Linux.

The SST-2 part needs T5X_METRICS_REFERENCE_DIR, a folder with `data/sst2/dev.tsv`.

Run it with:  python -m benchmarks commands
"""

import importlib.util
import os
import pathlib
import re
import statistics
import subprocess
import sys
import tempfile
import time

ROUNDS = int(os.environ.get("BENCH_ROUNDS", "3"))
COMMAND = [sys.executable, "-m", "t5x_metrics"]


def run(arguments, environment):
    """Returns the seconds, the peak megabytes, and the accuracy if one is printed."""
    start = time.perf_counter()
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(arguments, env=environment, **options) as process:
        printed = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, printed
    accuracy = re.search(r"accuracy +([\d.]+)", printed)
    return time.perf_counter() - start, usage.ru_maxrss / 1024, accuracy[1] if accuracy else None


def compare(commands, rounds, environment):
    """Runs the commands in turn. The first round fills the caches; the last command is the peer."""
    runs = {name: [] for name in commands}
    for _ in range(rounds + 1):
        for name, arguments in commands.items():
            runs[name].append(run(arguments, environment))
    peer = list(runs.values())[-1]
    for name, (first, *warm) in runs.items():
        seconds, megabytes, accuracies = zip(*warm, strict=True)
        ratios = [ours[0] / theirs[0] for ours, theirs in zip(warm, peer[1:], strict=True)]
        print(
            f"{name}: {statistics.median(seconds):.2f} s, {statistics.median(ratios):.2f} of the "
            f"peer's ({min(ratios):.2f} to {max(ratios):.2f}); at most {max(megabytes):.0f} MB; "
            f"first run {first[0]:.1f} s and {first[1]:.0f} MB"
            + (f"; accuracy {accuracies[0]}" if accuracies[0] else ""),
            flush=True,
        )


def main(scratch):
    environment = os.environ | {"JAX_ENABLE_COMPILATION_CACHE": "true", "XDG_CACHE_HOME": scratch}
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    environment.setdefault("HF_HOME", os.path.join(cache, "huggingface"))
    starts = {
        "from t5x_metrics import Average": [
            sys.executable,
            "-c",
            "from t5x_metrics import Average",
        ],
        "t5x-metrics --help": [*COMMAND, "--help"],
        "import clu.metrics": [sys.executable, "-c", "import clu.metrics"],
    }
    compare(starts, 3 * ROUNDS, environment)

    file = pathlib.Path(os.environ.get("T5X_METRICS_REFERENCE_DIR", ""), "data/sst2/dev.tsv")
    if not file.exists() or not importlib.util.find_spec("transformers"):
        print("Left out: SST-2, which needs T5X_METRICS_REFERENCE_DIR and transformers.")
        return
    ours = [
        *[*COMMAND, "eval", "--gin_file=eval.gin", "--gin.CHECKPOINT_PATH=google-t5/t5-small"],
        *[f"--gin.EVAL_FILE={file}", "--gin.INPUT_TEMPLATE=sst2 sentence: {sentence}"],
        *["--gin.TARGET_TEMPLATE={label}", '--gin.LABELS={"0": "negative", "1": "positive"}'],
        *['--gin.METRICS=["accuracy"]', f"--gin.EVAL_OUTPUT_DIR={scratch}/sst2"],
    ]
    theirs = [sys.executable, "-m", "benchmarks.sst2_with_transformers", file]
    compare({"SST-2, t5x-metrics eval": ours, "SST-2, transformers": theirs}, ROUNDS, environment)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
