"""Shows how the time and memory of `t5x-metrics score` grow with the examples. Needs Linux.

Run it with:  python benchmarks/scoring.py
"""

import json
import os
import pathlib
import random
import subprocess
import sys
import tempfile

SIZES = (20_000, 200_000)
TEXT = "she sells the rest of the eggs at the market and so makes this much every day"
FLAGS = [
    *["--gin_file=score.gin", "--gin.INPUT_TEMPLATE={question}", "--gin.TARGET_TEMPLATE={answer}"],
    *["--gin.PREDICTION_TEMPLATE={model.solution}", "--gin.EXTRACT=A: (.*)"],
    *["--gin.METRICS=['numeric_accuracy', 'squad_f1']", "--gin.ID_COLUMN=id"],
    *["--gin.SLICE_BY=['topic']", "--gin.CLUSTER_BY=passage"],
]


def write(path, rows):
    """One JSON array, which a reader that does not stream would hold whole."""
    draw, words = random.Random(0), TEXT.split()
    with path.open("w") as file:
        for row in range(rows):
            text = " ".join(draw.choices(words, k=40))
            record = {"id": row, "topic": row % 4, "passage": row // 5, "question": text}
            record |= {"answer": row % 3, "model": {"solution": f"{text}\nA: {draw.randrange(3)}"}}
            file.write(("," if row else "[") + json.dumps(record))
        file.write("]")


def main():
    seconds, megabytes = [], []
    for rows in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            path = pathlib.Path(folder, "answers.json")
            write(path, rows)
            command = [sys.executable, "-m", "t5x_metrics", "score", *FLAGS]
            command += [f"--gin.EVAL_FILE={path}", f"--gin.EVAL_OUTPUT_DIR={folder}/out"]
            process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                sys.exit("`score` failed.")
            seconds.append(usage.ru_utime + usage.ru_stime)
            megabytes.append(usage.ru_maxrss / 1024)
            print(
                f"{rows:>7,} examples  {path.stat().st_size / 1e6:3.0f} MB  "
                f"{seconds[-1]:5.1f} s of CPU  peak memory {megabytes[-1]:.0f} MB",
                flush=True,
            )
    print(f"time ratio {seconds[1] / seconds[0]:.1f}, memory {megabytes[1] - megabytes[0]:+.0f} MB")


if __name__ == "__main__":
    main()
