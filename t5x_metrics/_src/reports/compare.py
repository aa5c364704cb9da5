"""The paired comparison of two runs."""

import math
from collections.abc import Sequence
from typing import Any

from etils import epath

from t5x_metrics._src.reports.examples import (
    Example,
    NotMeasurable,
    measure_again,
    paired,
    read_examples,
)
from t5x_metrics._src.runs.reading import Run
from t5x_metrics._src.scoring import bootstrap
from t5x_metrics._src.scoring.estimates import Interval, from_tags

FORMAT_VERSION = 1


def compare(a: epath.PathLike, b: epath.PathLike) -> dict[str, Any]:
    """Pairs two runs' examples, and tests B - A for each task and metric.

    A run is a `MODEL_DIR` or an `EVAL_OUTPUT_DIR`, at its last evaluated step; `runs/a@100` names
    another. Runs on different examples are a `ValueError`.

    >>> import json, pathlib, tempfile
    >>> def evaluated(folder, right):
    ...     files = pathlib.Path(folder, "inference_eval")
    ...     files.mkdir()
    ...     rows = [{"target": "yes", "prediction": "yes" * (i < right)} for i in range(100)]
    ...     (files / "dev-000000.jsonl").write_text("\\n".join(map(json.dumps, rows)))
    ...     (files / "dev-metrics.jsonl").write_text(json.dumps({"step": 0, "accuracy": right}))
    ...     return folder
    >>> with tempfile.TemporaryDirectory() as a, tempfile.TemporaryDirectory() as b:
    ...     (result,) = compare(evaluated(a, 70), evaluated(b, 80))["results"]
    >>> result["difference"], result["interval"], result["p_value"] < 0.01
    (10.0, [4.0, 16.0], True)
    """
    return compare_runs(Run(a), Run(b))


def compare_runs(a: Run, b: Run) -> dict[str, Any]:
    for run in (a, b):
        if not run.inferences:
            raise ValueError(
                f"{run.name} has no inference evaluation, so no examples to pair. Run "
                "`t5x-metrics eval` on its checkpoint, and compare the EVAL_OUTPUT_DIR."
            )
    in_a, in_b = a.at_step(a.inferences), b.at_step(b.inferences)
    tasks = {task: task for task in in_a if task in in_b}
    if len(in_a) == len(in_b) == 1:  # A task is named after its file, which may have been renamed.
        tasks = dict(zip(in_a, in_b, strict=True))
    if not tasks:
        raise ValueError(
            f"The runs share no task: {a.name} has {list(in_a)}, and {b.name} has {list(in_b)}. "
            "Evaluate both on the same data."
        )
    notes = [f"Only {a.name} has the task {task}." for task in in_a if task not in tasks]
    notes += [f"Only {b.name} has the task {task}." for task in in_b if task not in tasks.values()]

    results = []
    for task, other in tasks.items():
        first, second = _paired_examples(a, task, b, other)
        if len(first) < bootstrap.FEW_EXAMPLES:
            notes.append(
                f"{task} has only {len(first)} example(s), so its intervals are too narrow. "
                "Its p-values hold."
            )
        for tag in from_tags(in_a[task] | in_b[other]):
            test = _test(tag, in_a[task].get(tag), first, in_b[other].get(tag), second)
            results.append({"task": task, "metric": tag, "examples": len(first), **test})
    return {
        "format_version": FORMAT_VERSION,
        "a": {"run": str(a.folder), "step": a.step},
        "b": {"run": str(b.folder), "step": b.step},
        "results": results,
        "notes": notes,
    }


def _paired_examples(a: Run, task: str, b: Run, other: str) -> tuple[list[Example], list[Example]]:
    first, second = read_examples(a, task), read_examples(b, other)
    for run, name, examples in ((a, task, first), (b, other, second)):
        if not examples:
            raise ValueError(
                f"{run.name} has no example rows of {name} at step {run.step}, so nothing to pair. "
                "Let that evaluation finish, or run `t5x-metrics eval` on the checkpoint."
            )
    try:
        return first, paired(first, second)
    except ValueError as error:
        raise ValueError(
            f"{a.name} and {b.name} were evaluated on different examples of {task}: {error}. "
            "Evaluate both, to the end, with the same data, templates, LABELS and EVAL_STEPS."
        ) from None


def _test(
    tag: str, a: float | None, first: Sequence[Example], b: float | None, second: Sequence[Example]
) -> dict[str, Any]:
    result = {"a": a, "b": b, "difference": None, "interval": None, "p_value": None}
    if a is None or b is None:
        return {**result, "note": "Only one of the runs logged it."}
    result["difference"] = b - a
    try:
        both = measure_again(tag, [(a, first), (b, second)])
    except NotMeasurable as reason:
        return {**result, "note": f"No interval or test. {reason}" if str(reason) else None}
    interval = bootstrap.paired_interval(both, len(first))
    p_value = bootstrap.paired_p_value(both, len(first))
    ends = None if math.isnan(interval.low) else list(interval)
    return {**result, "interval": ends, "p_value": p_value, "note": _caveat(interval, p_value)}


def _caveat(interval: Interval, p_value: float) -> str | None:
    if math.isnan(interval.low):
        return "No interval. The metric is undefined on too many resamples."
    if not interval.has_width:
        return "The difference is the same on every resample; on other examples it may not be."
    if p_value > 0.05 and not interval.low <= 0 <= interval.high:
        return "The interval leaves out 0, yet p is above 0.05. Trust p: few examples may differ."
    return None
