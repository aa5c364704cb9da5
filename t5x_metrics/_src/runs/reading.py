"""Reads a run's folder, which may be live or killed, and changes nothing in it."""

import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from t5x_metrics._src.base.json_lines import is_number, read_rows, read_scalars
from t5x_metrics._src.runs.layout import (
    INFERENCE_EVAL,
    METRICS,
    SEQIO_METRICS,
    TRAIN,
    TRAINING_EVAL,
    examples_file,
    is_training_run,
    read_stamp,
)
from t5x_metrics._src.runs.named_steps import folder_and_step
from t5x_metrics._src.scoring.grouping import Grouping, as_text
from t5x_metrics._src.scoring.text_metric import Row, references

ByStep = dict[int, dict[str, float]]


class Example(NamedTuple):
    """A row as texts. It lacks the prediction or the score if no metric needed that.

    Attributes:
      output: the model's whole text, if the prediction is only a part of it.
    """

    input: str
    references: Sequence[str]
    prediction: str | None
    output: str | None
    score: float | None
    columns: Mapping[str, Any]

    @classmethod
    def of(cls, row: Row) -> "Example":
        prediction, output = row.get("prediction"), row.get("output")
        return cls(
            input=_input(row.get("input", {})),
            references=references(row),
            prediction=prediction,
            output=output if isinstance(output, str) and output != prediction else None,
            score=float(row["score"]) if is_number(row.get("score")) else None,
            columns=row.get("columns", {}),
        )

    @property
    def target(self) -> str:
        return " | ".join(self.references)


class Run:
    """A training or evaluation folder, at the step after its `@` or else the last evaluated one.

    Attributes:
      name: the path as it was given.
      losses: by task and step, the values of loss evaluation.
      inferences: likewise, of inference evaluation.
      step: `None` if nothing was evaluated.
    """

    def __init__(self, path: epath.PathLike) -> None:
        self.name = os.fspath(path)
        self.folder, named_step = folder_and_step(self.name)
        _require_run(self.folder)
        self.losses = _read_tasks(self.folder / TRAINING_EVAL)
        self.inferences = _read_tasks(self.folder / INFERENCE_EVAL)

        evaluated = self.inferences or self.losses
        steps = sorted({step for by_step in evaluated.values() for step in by_step})
        if named_step is not None and named_step not in steps:
            known = f"The evaluated steps are {steps}." if steps else "It has no evaluation."
            raise ValueError(f"{self.folder} was not evaluated at step {named_step}. {known}")
        self.step = max(steps, default=None) if named_step is None else named_step

    def at_step(self, by_task: Mapping[str, ByStep]) -> dict[str, dict[str, float]]:
        return {task: rows[self.step] for task, rows in by_task.items() if self.step in rows}

    def is_same_run(self, other: "Run") -> bool:
        return os.path.realpath(self.folder) == os.path.realpath(other.folder)

    def rows(self, task: str) -> Iterator[Row]:
        """Those of a task's inference evaluation at this step, if there are any."""
        if self.step is not None:
            path = examples_file(self.folder, task, self.step)
            yield from map(_with_texts, read_rows(path, is_finished=True))

    def grouping(self, task: str) -> Grouping:
        log = read_rows(self.folder / INFERENCE_EVAL / f"{task}{SEQIO_METRICS}")
        by_step = {row["step"]: Grouping.from_fields(row) for row in log}
        return by_step.get(self.step, Grouping())

    def training_log(self) -> Iterator[tuple[int, dict[str, float]]]:
        return read_scalars(self.folder / TRAIN / METRICS)


def _require_run(folder: epath.Path) -> None:
    if is_training_run(folder):
        read_stamp(folder)  # It refuses a newer format.
    elif not any((folder / name).is_dir() for name in (TRAIN, TRAINING_EVAL, INFERENCE_EVAL)):
        problem = "holds no run" if folder.exists() else "does not exist"
        raise ValueError(
            f"{folder} {problem}. Give a MODEL_DIR or an EVAL_OUTPUT_DIR, or one of its steps as "
            "in runs/a@100."
        )


def _read_tasks(folder: epath.Path) -> dict[str, ByStep]:
    paths = sorted(folder.iterdir()) if folder.is_dir() else []
    logs = {path.name: path / METRICS for path in paths if path.is_dir()}
    for path in paths:
        if path.name.endswith(SEQIO_METRICS):  # This one is there whichever writers a run has.
            logs[path.name.removesuffix(SEQIO_METRICS)] = path
    tasks = {}
    for task, log in logs.items():
        by_step = dict(read_scalars(log))
        if by_step:
            tasks[task] = {step: by_step[step] for step in sorted(by_step)}
    return tasks


def _with_texts(row: dict[str, Any]) -> Row:
    """A postprocessor may have made a number, a list or a dict of a text."""
    target = row.get("target")
    if not (isinstance(target, list) and {*map(type, target)} == {str}):
        row["target"] = as_text(target)
    if "prediction" in row:
        row["prediction"] = as_text(row["prediction"])
    return row


def _input(features: Mapping[str, Any]) -> str:
    """The text if the task kept it, since token ids differ between vocabularies."""
    if "inputs_pretokenized" in features:
        return as_text(features["inputs_pretokenized"])
    inputs = {name: ids for name, ids in features.items() if not name.startswith("targets")}
    return as_text(inputs) if inputs else ""
