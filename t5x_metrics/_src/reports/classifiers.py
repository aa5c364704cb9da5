"""The curves and confusion matrices that metrics logged, for the report."""

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from t5x_metrics._src.base.json_lines import read_rows
from t5x_metrics._src.reports.curves import drawn
from t5x_metrics._src.runs.layout import INFERENCE_EVAL, TRAINING_EVAL
from t5x_metrics._src.runs.reading import StoredRun
from t5x_metrics._src.writers.format import PLOTS

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_PLOTS = 24  # Of each task.
_CURVES = {  # By kind: its title, and those of its axes.
    "roc": ("ROC", "false positive rate", "true positive rate"),
    "precision_recall": ("Precision and recall", "recall", "precision"),
    "reliability": ("Reliability", "predicted probability", "observed share"),
}
_Plot = Mapping[str, Any]  # As `metrics/plots.py` makes it, with its `value` and `step`.


class CurvePlot(NamedTuple):
    """`plots` is by system, as is a `MatrixPlot`'s `system`: by the index in the report."""

    title: str
    tag: str
    plots: dict[int, _Plot]
    image: str


class MatrixPlot(NamedTuple):
    """Each row is a class's name, its total, and each cell's count and share of that total."""

    tag: str
    system: int
    plot: _Plot
    rows: list[tuple[str | None, float, list[tuple[float, float]]]]


class TaskPlots(NamedTuple):
    curves: list[CurvePlot]
    matrices: list[MatrixPlot]
    left_out: list[str]


def plots_by_task(runs: Sequence[StoredRun], colors: Sequence[str]) -> dict[str | None, TaskPlots]:
    """Those of training come last, under `None`."""
    found: dict[str | None, dict[tuple[str, str], dict[int, _Plot]]] = {}
    for index, run in enumerate(runs):
        for task, tag, plot in _logged(run):
            found.setdefault(task, {}).setdefault((tag, plot["kind"]), {})[index] = plot
    tasks = {}
    for task in sorted(found, key=lambda task: task is None):
        listed = list(found[task].items())
        own = tasks[task] = TaskPlots([], [], [tag for (tag, _), _ in listed[_MOST_PLOTS:]])
        for (tag, kind), plots in listed[:_MOST_PLOTS]:
            if kind == "confusion":
                own.matrices.extend(MatrixPlot(tag, i, x, _rows(x)) for i, x in plots.items())
            elif kind in _CURVES:
                image = _chart(kind, [(colors[index], plot) for index, plot in plots.items()])
                own.curves.append(CurvePlot(_CURVES[kind][0], tag, plots, image))
        own.curves.sort(key=lambda x: [title for title, *_ in _CURVES.values()].index(x.title))
    return tasks


def _logged(run: StoredRun) -> Iterator[tuple[str | None, str, _Plot]]:
    """Each task's at the run's step, and the last of each tag in training."""
    folders: list[tuple[str | None, Any]] = [
        *((task, run.folder / TRAINING_EVAL / task) for task in run.losses),
        *((task, run.folder / INFERENCE_EVAL / task) for task in run.inferences),
        (None, run.training_folder),
    ]
    for task, folder in folders:
        latest: dict[str, _Plot] = {}
        for row in read_rows(folder / PLOTS):
            step = row.pop("step", None)
            if task is None or step == run.step:
                latest |= {tag: {**plot, "step": step} for tag, plot in row.items()}
        yield from ((task, tag, plot) for tag, plot in latest.items())


def _rows(plot: _Plot) -> list[tuple[str | None, float, list[tuple[float, float]]]]:
    rows = []
    for name, counts in zip(plot["classes"], plot["rows"], strict=True):
        total = sum(counts)
        rows.append((name, total, [(count, count / total if total else 0) for count in counts]))
    return rows


def _chart(kind: str, plots: Sequence[tuple[str, _Plot]]) -> str:
    def draw(axes: "Axes") -> None:
        if kind != "precision_recall":  # Chance, or perfect calibration.
            axes.plot([0, 1], [0, 1], color="#c4c9d0", linewidth=1, linestyle="--")
        for color, plot in plots:
            axes.plot(plot["x"], plot["y"], color=color, linewidth=1.6)
            if "share" in plot:
                areas = 6 + 200 * np.array(plot["share"])
                axes.scatter(plot["x"], plot["y"], areas, color=color, linewidths=0, clip_on=False)
        _, across, up = _CURVES[kind]
        ticks = {"xticks": [0, 0.25, 0.5, 0.75, 1], "yticks": [0, 0.25, 0.5, 0.75, 1]}
        axes.set(xlim=(-0.02, 1.02), ylim=(-0.02, 1.02), xlabel=across, ylabel=up, **ticks)
        axes.grid(axis="x")
        axes.set_axisbelow(True)
        axes.set_position((0.19, 0.16, 0.77, 0.81))

    return drawn(draw, height=3.2)
