"""The HTML report."""

import importlib.resources
import os
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from t5x_metrics._src.base.console import printable
from t5x_metrics._src.base.files import write_atomically
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.reports import curves, tables
from t5x_metrics._src.reports.charts import COLORS, chart
from t5x_metrics._src.reports.compare import compare_runs
from t5x_metrics._src.reports.curves import Curve
from t5x_metrics._src.reports.results import results_by_task
from t5x_metrics._src.runs.reading import Run
from t5x_metrics._src.scoring.bootstrap import FEW_EXAMPLES
from t5x_metrics._src.writers.format import format_interval, format_number

_MOST_CHARTS = 24  # In each group.
_CurvesByRun = Mapping[int, Mapping[str, Curve]]  # Runs go by their index in the report.


class _Comparison(NamedTuple):
    rows: list[tables.ComparisonRow]
    notes: list[str]


class _Charts(NamedTuple):
    images: dict[str, str]
    left_out: list[str]


class _Configs(NamedTuple):
    """The runs that have a config, the bindings that differ among them, and the rest."""

    runs: list[int]
    different: dict[str, list[str]]
    shared: dict[str, str]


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
    paths = [runs] if isinstance(runs, str | os.PathLike) else runs
    opened = [Run(path) for path in paths]
    if not opened:
        raise ValueError("A report needs at least one run.")
    if to_path(output).is_dir():
        raise ValueError(f"{output} is a folder. Name a file, such as report.html.")

    training, evaluation, seconds = {}, {}, {}
    for index, run in enumerate(opened):
        if any(run.folder == earlier.folder for earlier in opened[:index]):
            continue  # Two steps of one run share its curves.
        training[index], seconds[index] = curves.training_curves(run)
        evaluation[index] = curves.evaluation_curves(run)
    main_tags, detail_tags = curves.by_importance(_all_keys(training.values()))

    colors = [COLORS[index % len(COLORS)] for index in range(len(opened))]
    baseline, *others = opened
    page = _render(
        runs=opened,
        colors=colors,
        tasks=results_by_task(opened),
        comparisons=[_comparison(baseline, run) for run in others],
        training=_charts(main_tags, training, colors),
        details=_charts(detail_tags, training, colors),
        evaluation=_charts(_all_keys(evaluation.values()), evaluation, colors),
        seconds={index: spent for index, spent in seconds.items() if any(spent.values())},
        configs=_configs(opened),
        few_examples=FEW_EXAMPLES,
        most_points=curves.MOST_POINTS,
    )
    write_atomically(to_path(output), page.encode(errors="backslashreplace"))


def _render(**content: Any) -> str:
    import jinja2

    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        number=format_number, interval=format_interval, printable=printable, duration=_duration
    )
    template = importlib.resources.files(__package__).joinpath("report.html").read_text("utf-8")
    return environment.from_string(template).render(content)


def _all_keys(mappings: Iterable[Mapping[str, Any]]) -> list[str]:
    """Each once, in the order in which they first occur."""
    return list(dict.fromkeys(key for mapping in mappings for key in mapping))


def _comparison(a: Run, b: Run) -> _Comparison:
    try:
        comparison = compare_runs(a, b)
    except ValueError as reason:
        return _Comparison(rows=[], notes=[f"Not compared. {reason}"])
    return _Comparison(tables.comparison_rows(comparison), tables.comparison_notes(comparison))


def _charts(tags: list[str], by_run: _CurvesByRun, colors: Sequence[str]) -> _Charts:
    images = {}
    for tag in tags[:_MOST_CHARTS]:
        images[tag] = chart([(colors[run], own[tag]) for run, own in by_run.items() if tag in own])
    return _Charts(images, left_out=tags[_MOST_CHARTS:])


def _configs(runs: Sequence[Run]) -> _Configs:
    every = {index: run.bindings() for index, run in enumerate(runs)}
    by_run = {index: bindings for index, bindings in every.items() if bindings}
    different, shared = {}, {}
    macros_first = sorted(_all_keys(by_run.values()), key=lambda key: ("." in key, key))
    for key in macros_first:
        texts = [bindings.get(key, "unset") for bindings in by_run.values()]
        if len(set(texts)) > 1:
            different[key] = texts
        else:
            shared[key] = texts[0]
    return _Configs(list(by_run), different, shared)


def _duration(seconds: float) -> str:
    if seconds >= 2 * 3600:
        return f"{seconds / 3600:.1f} h"
    if seconds >= 2 * 60:
        return f"{seconds / 60:.1f} min"
    return f"{seconds:.1f} s"
