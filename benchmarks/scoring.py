"""Shows how the time and memory of `score`, `compare` and `report` grow with the examples.

It needs Linux. Run it with:  python benchmarks/scoring.py [METRIC ...]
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
MACROS = [
    "INPUT_TEMPLATE={question}",
    "TARGET_TEMPLATE={answer}",
    "EXTRACT=A: (.*)",
    "ID_COLUMN=id",
    "SLICE_BY=['topic']",
    "CLUSTER_BY=passage",
]


def write(path, rows):
    """One JSON array, which a reader that does not stream would hold whole."""
    draw, words = random.Random(0), TEXT.split()

    def answer():
        return " ".join(draw.choices("xy", k=4))

    with path.open("w") as file:
        for row in range(rows):
            text = " ".join(draw.choices(words, k=40))
            record = {"id": row, "topic": row % 4, "passage": row // 5, "question": text}
            record["answer"] = answer()
            for model in "ab":
                record[model] = {"solution": f"{text}\nA: {answer()}"}
            file.write(("," if row else "[") + json.dumps(record))
        file.write("]")


def commands(folder, metrics):
    def score(model):
        own = [f"PREDICTION_TEMPLATE={{{model}.solution}}", f"EVAL_OUTPUT_DIR={folder / model}"]
        macros = [f"EVAL_FILE={folder / 'answers.json'}", f"METRICS={metrics}", *own, *MACROS]
        return ["score", "--gin_file=score.gin", *(f"--gin.{macro}" for macro in macros)]

    runs = [str(folder / model) for model in "ab"]
    return {
        "score a": score("a"),
        "score b": score("b"),
        "compare": ["compare", *runs],
        "report": ["report", *runs, "--output", str(folder / "report.html")],
    }


def measure(arguments):
    """The seconds of CPU time and the peak of resident megabytes, in a process of its own."""
    command = [sys.executable, "-m", "t5x_metrics", *arguments]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"`{arguments[0]}` failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def main():
    metrics = sys.argv[1:] or ["accuracy", "squad_f1"]
    costs = []
    for rows in SIZES:
        with tempfile.TemporaryDirectory() as scratch:
            folder = pathlib.Path(scratch)
            write(folder / "answers.json", rows)
            by_name = commands(folder, metrics)
            costs.append({name: measure(arguments) for name, arguments in by_name.items()})
    few, many = costs
    print(f"From {SIZES[0]:,} to {SIZES[1]:,} examples:")
    for name in few:
        (seconds, memory), (more_seconds, more_memory) = few[name], many[name]
        print(
            f"{name:<8} {seconds:5.1f} to {more_seconds:5.1f} s of CPU "
            f"({more_seconds / seconds:.1f} times), "
            f"peak memory {memory:.0f} to {more_memory:.0f} MB ({more_memory - memory:+.0f})"
        )


if __name__ == "__main__":
    main()
