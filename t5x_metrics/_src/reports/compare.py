"""The paired comparison of two runs."""

from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

from etils import epath

from t5x_metrics._src.reports.examples import Logged, NotMeasurable, measure_again, paired
from t5x_metrics._src.runs.reading import Example, Run
from t5x_metrics._src.scoring import bootstrap, table
from t5x_metrics._src.scoring.estimates import Estimate, Interval, from_tags

FORMAT_VERSION = 1


class _Difference(NamedTuple):
    """B - A, as far as it is known. The note says why it is not, or how to read it."""

    estimate: Estimate | None = None
    p_value: float | None = None
    note: str | None = None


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
    tasks = _paired_tasks(in_a, in_b)
    if not tasks:
        raise ValueError(
            f"The runs share no task: {a.name} has {list(in_a)}, and {b.name} has {list(in_b)}. "
            "Evaluate both on the same data."
        )
    notes = [f"Only {a.name} has the task {task}." for task in in_a if task not in tasks]
    notes += [f"Only {b.name} has the task {task}." for task in in_b if task not in tasks.values()]

    results = []
    for task_a, task_b in tasks.items():
        examples_a, examples_b = _paired_examples(a, task_a, b, task_b)
        if len(examples_a) < bootstrap.FEW_EXAMPLES:
            notes.append(
                f"{task_a} has only {len(examples_a)} example(s), so its intervals are too narrow. "
                "Its p-values hold."
            )
        for tag in from_tags(in_a[task_a] | in_b[task_b]):
            value_a, value_b = in_a[task_a].get(tag), in_b[task_b].get(tag)
            if value_a is None or value_b is None:
                difference = _Difference(note="Only one of the runs logged it.")
            else:
                difference = _test(tag, Logged(value_a, examples_a), Logged(value_b, examples_b))
            results.append(
                {
                    "task": task_a,
                    "metric": tag,
                    "examples": len(examples_a),
                    "a": value_a,
                    "b": value_b,
                    **_to_json(difference),
                }
            )
    return {
        "format_version": FORMAT_VERSION,
        "a": {"run": str(a.folder), "step": a.step},
        "b": {"run": str(b.folder), "step": b.step},
        "results": results,
        "notes": notes,
    }


def _paired_tasks(in_a: Collection[str], in_b: Collection[str]) -> dict[str, str]:
    """Each task's name in B, by its name in A."""
    if len(in_a) == len(in_b) == 1:  # A task is named after its file, which may have been renamed.
        return dict(zip(in_a, in_b, strict=True))
    return {task: task for task in in_a if task in in_b}


def _paired_examples(
    a: Run, task_a: str, b: Run, task_b: str
) -> tuple[Sequence[Example], Sequence[Example]]:
    examples_a, examples_b = _required_examples(a, task_a), _required_examples(b, task_b)
    try:
        return examples_a, paired(examples_a, examples_b)
    except ValueError as error:
        raise ValueError(
            f"{a.name} and {b.name} were evaluated on different examples of {task_a}: {error}. "
            "Evaluate both, to the end, with the same data, templates, LABELS and EVAL_STEPS."
        ) from None


def _required_examples(run: Run, task: str) -> list[Example]:
    examples = run.examples(task)
    if not examples:
        raise ValueError(
            f"{run.name} has no example rows of {task} at step {run.step}, so nothing to pair. "
            "Let that evaluation finish, or run `t5x-metrics eval` on the checkpoint."
        )
    return examples


def _test(tag: str, a: Logged, b: Logged) -> _Difference:
    value = b.value - a.value
    if table.is_invalid_count(tag):  # A count needs no interval, and no excuse.
        return _Difference(Estimate(value))
    try:
        both = measure_again(tag, [a, b])
    except NotMeasurable as reason:
        return _Difference(Estimate(value), note=f"No interval or test. {reason}")
    interval = bootstrap.paired_interval(both, len(a.examples))
    p_value = bootstrap.paired_p_value(both, len(a.examples))
    return _Difference(Estimate(value, interval), p_value, _caveat(interval, p_value))


def _to_json(difference: _Difference) -> dict[str, Any]:
    value, interval = difference.estimate or (None, None)
    return {
        "difference": value,
        "interval": list(interval) if interval is not None and interval.is_defined else None,
        "p_value": difference.p_value,
        "note": difference.note,
    }


def _caveat(interval: Interval, p_value: float) -> str | None:
    if not interval.is_defined:
        return "No interval. The metric is undefined on too many resamples."
    if not interval.has_width:
        return "The difference is the same on every resample; on other examples it may not be."
    if p_value > 0.05 and not interval.low <= 0 <= interval.high:
        return "The interval leaves out 0, yet p is above 0.05. Trust p: few examples may differ."
    return None
