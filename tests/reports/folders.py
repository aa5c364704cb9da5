"""Writes run folders, and runs the two commands."""

import json

import numpy as np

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


def scored(folder, records, metrics=("accuracy",), **macros):
    """Of records with a `question`, a `label` and a `guess`."""
    file = folder.with_name(f"{folder.name}-data") / "dev.jsonl"
    append(file, records)
    templates = {"input_template": "{question}", "target_template": "{label}"} | macros
    data = cli.DataConfig(
        eval_file=file, prediction_template="{guess}", metrics=metrics, **templates
    )
    cli.run_scoring(str(folder), data, writers=[])
    return folder


def records_of(seed, size=120, right=0.6):
    """The same questions for every seed, four to a passage."""
    labels = np.random.default_rng(0).choice(["cat", "dog", "owl"], size).tolist()
    rng = np.random.default_rng([1, seed])
    return [
        {
            "id": i,
            "question": f"question {i}",
            "passage": i // 4,
            "topic": "law" if i < 40 else "art",
            "label": label,
            "guess": label if rng.random() < right else str(rng.choice(["cat", "owl", "?"])),
        }
        for i, label in enumerate(labels)
    ]


def outcomes(records):
    return np.array([100.0 * (record["guess"] == record["label"]) for record in records])
