"""The HTML report."""

import importlib.resources
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from etils import epath

from t5x_metrics._src.base.console import printable
from t5x_metrics._src.base.files import write_atomically
from t5x_metrics._src.reports import curves as curve_data
from t5x_metrics._src.reports import tables
from t5x_metrics._src.reports.charts import COLORS, chart
from t5x_metrics._src.reports.compare import compare_runs
from t5x_metrics._src.reports.examples import read_examples
from t5x_metrics._src.runs.reading import Run
from t5x_metrics._src.scoring.bootstrap import FEW_EXAMPLES
from t5x_metrics._src.writers.format import format_interval, format_number, is_headline

_MOST_CHARTS = 24  # In each group.


def write_report(runs: Sequence[epath.PathLike] | epath.PathLike, output: epath.PathLike) -> None:
    """Writes one HTML file that needs no network and no script. Runs are named as for `compare`.

    >>> import pathlib, tempfile
    >>> from t5x_metrics import JsonlWriter
    >>> with tempfile.TemporaryDirectory() as run:
    ...     JsonlWriter(f"{run}/train").write_scalars(1, {"loss": 2.5})
    ...     write_report([run], f"{run}/report.html")
    ...     pathlib.Path(run, "report.html").read_text()[:15]
    '<!doctype html>'
    """
    import jinja2

    opened = [Run(path) for path in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not opened:
        raise ValueError("A report needs at least one run.")
    if epath.Path(output).is_dir():
        raise ValueError(f"{output} is a folder. Name a file, such as report.html.")
    colors = [COLORS[index % len(COLORS)] for index in range(len(opened))]
    # Two steps of one run share its curves.
    folders = [run.folder for run in opened]
    distinct = [i for i, folder in enumerate(folders) if folders.index(folder) == i]
    training, evaluation, seconds = {}, {}, {}
    for i in distinct:
        training[i], seconds[i] = curve_data.training_curves(opened[i])
        evaluation[i] = curve_data.evaluation_curves(opened[i])
    main, details = curve_data.by_importance(tag for curves in training.values() for tag in curves)

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"number": format_number, "printable": printable, "duration": _duration}
    template = importlib.resources.files(__package__).joinpath("report.html").read_text("utf-8")
    page = environment.from_string(template).render(
        runs=opened,
        colors=colors,
        tasks=_tasks(opened),
        comparisons=[_comparison(opened[0], run) for run in opened[1:]],
        training=_charts(main, training, colors),
        details=_charts(details, training, colors),
        evaluation=_charts((t for c in evaluation.values() for t in c), evaluation, colors),
        seconds={i: spent for i, spent in seconds.items() if any(spent.values())},
        configs=_configs(opened),
        few_examples=FEW_EXAMPLES,
        most_points=curve_data.MOST_POINTS,
        format_interval=format_interval,
    )
    write_atomically(epath.Path(output), page.encode(errors="backslashreplace"))


def _tasks(runs: Sequence[Run]) -> dict[str, dict[str, Any]]:
    """By task: estimates by metric and run, and the number of examples and the worst by run."""
    tasks: dict[str, dict[str, Any]] = {}
    for index, run in enumerate(runs):
        inferences, losses = run.at_step(run.inferences), run.at_step(run.losses)
        for name in {**inferences, **losses}:
            task = tasks.setdefault(name, {"metrics": {}, "sizes": {}, "worst": {}})
            examples = read_examples(run, name) if name in inferences else []
            found = tables.estimates(inferences.get(name, {}), examples)
            for tag, value in losses.get(name, {}).items():
                if is_headline(tag):
                    found[f"{tag} (loss evaluation)"] = tables.Estimate(value)
            for tag, estimate in found.items():
                task["metrics"].setdefault(tag, {})[index] = estimate
            task["sizes"][index] = len(examples)
            if examples:
                task["worst"][index] = tables.worst(examples)
    for task in tasks.values():
        task["bars"] = {tag: _bars(by_run) for tag, by_run in task["metrics"].items()}
    return tasks


def _bars(by_run: Mapping[int, tables.Estimate]) -> dict[int, list[float]]:
    """Each interval's low end, value and high end, in percent of the range of them all."""
    points = {i: [e.interval.low, e.value, e.interval.high] for i, e in by_run.items()}
    points = {i: three for i, three in points.items() if all(map(math.isfinite, three))}
    every = [x for three in points.values() for x in three]
    if len(points) < 2 or min(every) == max(every):
        return {}
    low, span = min(every), max(every) - min(every)
    return {i: [round(100 * (x - low) / span, 1) for x in three] for i, three in points.items()}


def _comparison(a: Run, b: Run) -> dict[str, Any]:
    try:
        comparison = compare_runs(a, b)
    except ValueError as reason:
        return {"rows": [], "notes": [f"Not compared. {reason}"]}
    rows = tables.comparison_rows(comparison)
    return {"rows": rows, "notes": tables.comparison_notes(comparison)}


def _charts(
    tags: Iterable[str], by_run: Mapping[int, Mapping[str, curve_data.Curve]], colors: Sequence[str]
) -> dict[str, Any]:
    tags = list(dict.fromkeys(tags))
    images = {
        tag: chart([(colors[i], curves[tag]) for i, curves in by_run.items() if tag in curves])
        for tag in tags[:_MOST_CHARTS]
    }
    return {"images": images, "left_out": tags[_MOST_CHARTS:]}


def _configs(runs: Sequence[Run]) -> dict[str, Any]:
    """The bindings that differ among the runs that have a config, and those that they share."""
    by_run = {i: bindings for i, run in enumerate(runs) if (bindings := run.bindings())}
    keys = sorted({key for own in by_run.values() for key in own}, key=lambda k: ("." in k, k))
    values = {key: [own.get(key, "unset") for own in by_run.values()] for key in keys}
    return {
        "runs": list(by_run),
        "different": {key: texts for key, texts in values.items() if len(set(texts)) > 1},
        "shared": {key: texts[0] for key, texts in values.items() if len(set(texts)) == 1},
    }


def _duration(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds >= 7200 else ("min", 60) if seconds >= 120 else ("s", 1)
    return f"{seconds / size:.1f} {unit}"
