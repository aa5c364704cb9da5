"""Writes run folders, and runs the two commands."""

import json

from t5x_metrics import cli


def append(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a") as file:
        file.writelines(json.dumps(row) + "\n" for row in rows)


def rows_of(right, size=40):
    """The first `right` predictions are right."""
    return [
        {
            "input": {"inputs_pretokenized": f"question {i}", "inputs": [right, i]},
            "target": "yes",
            "prediction": "yes" if i < right else "no",
            "score": -i,
        }
        for i in range(size)
    ]


def evaluated(folder, rows, step=0, task="my-dev-000001", **metrics):
    accuracy = 100 * sum(row["target"] == row["prediction"] for row in rows) / len(rows)
    logged = {"step": step, "accuracy": accuracy, **metrics}
    append(folder / f"inference_eval/{task}-metrics.jsonl", [logged])
    append(folder / f"inference_eval/{task}-{step:06}.jsonl", rows)
    return folder


def command(*arguments):
    assert cli.main(list(map(str, arguments))) == 0
