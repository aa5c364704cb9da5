"""Shows whether a long run's memory stays flat. Needs Linux.

Run it with:  python benchmarks/long_run.py --gin_file=tests/tiny.gin
"""

import pathlib
import re
import subprocess
import sys
import tempfile

STEPS, EVERY = 60_000, 4_000


def resident_megabytes(pid):
    status = pathlib.Path(f"/proc/{pid}/status").read_text()
    return int(re.search(r"VmRSS:\s+(\d+)", status)[1]) / 1024


def main(flags):
    with tempfile.TemporaryDirectory() as folder:
        macros = {
            "MODEL_DIR": folder,
            "TRAIN_STEPS": STEPS,
            "STATS_PERIOD": 10,
            "EVAL_PERIOD": 500,
            "CHECKPOINT_PERIOD": 200,
        }
        command = [sys.executable, "-m", "t5x_metrics", "train", *flags]
        command += [f"--gin.{name}={value}" for name, value in macros.items()]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            for line in process.stdout:
                if (logged := re.match(r"step (\d+)  loss", line)) and int(logged[1]) % EVERY == 0:
                    print(
                        f"step {logged[1]:>6}  {resident_megabytes(process.pid):.0f} MB", flush=True
                    )
    return process.returncode


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
