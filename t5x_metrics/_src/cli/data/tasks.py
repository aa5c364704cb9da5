"""The tasks that EVAL_FILE and EVAL_TASKS name."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Protocol

from t5x_metrics._src.cli.data.config import FILE_SETTINGS, DataConfig
from t5x_metrics._src.data.files.pairs import PairReader
from t5x_metrics._src.data.files.splits import task_name
from t5x_metrics._src.data.files.tables import File, Table


class OpenFile(Protocol):
    reader: PairReader
    table: Table


def settings_by_task(config: DataConfig) -> dict[str, DataConfig]:
    """The settings of each task that is evaluated, with its own `eval_file`."""
    return {
        name: dataclasses.replace(config, eval_tasks=None, **own)
        for name, own in changes_by_task(config).items()
    }


def changes_by_task(config: DataConfig) -> dict[str, dict[str, Any]]:
    """What each task sets for itself."""
    changes: list[tuple[str, dict[str, Any]]]
    changes = [(name, {"eval_file": file}) for name, file in _eval_files(config).items()]
    changes += _task_changes(config.eval_tasks or {}, config.prediction_template is not None)
    tasks = dict(changes)
    if len(tasks) < len(changes):
        names = [name for name, _ in changes]
        raise ValueError(f"The tasks would be logged as {names}. Give them distinct names.")
    return tasks


def tasks_with_own_settings(config: DataConfig) -> set[str]:
    return {task_name(str(name)) for name in config.eval_tasks or ()}


def check_files(
    config: DataConfig, tasks: Mapping[str, OpenFile], train: OpenFile | None = None
) -> None:
    """Files that share their settings are checked together, since those need suit only some."""
    own_settings = tasks_with_own_settings(config)
    shared = [train] if train else []
    for name, task in tasks.items():
        if name in own_settings:
            task.reader.check_tables([task.table])
        else:
            shared.append(task)
    if shared:
        shared[0].reader.check_tables([task.table for task in shared])


def _eval_files(config: DataConfig) -> dict[str, File]:
    """The files to evaluate, by the names of their tasks."""
    if not isinstance(config.eval_file, Mapping):
        file = config.eval_file
        return {task_name(Table(file).stem): file} if file else {}
    files = {task_name(str(name)): file for name, file in config.eval_file.items()}
    if len(files) < len(config.eval_file):
        raise ValueError(
            f"The tasks in EVAL_FILE, {list(config.eval_file)}, would be logged as "
            f"{list(files)}. Give them names that differ in a letter or digit."
        )
    return dict(files)


def _task_changes(tasks: Any, has_predictions: bool) -> list[tuple[str, dict[str, Any]]]:
    example = {"dev": {"EVAL_FILE": "dev.csv", "METRICS": ["f1"]}}
    if not isinstance(tasks, Mapping) or not all(isinstance(t, Mapping) for t in tasks.values()):
        raise ValueError(f"EVAL_TASKS must be like {example}, not {tasks!r}.")
    known = {
        *FILE_SETTINGS,
        "eval_file",
        "task_feature_lengths",
        "eval_steps",
        "max_decode_length",
        "shots_target_template",
    }
    known.remove("eval_tasks")
    if has_predictions:
        known.add("prediction_template")
    changes = []
    for name, macros in tasks.items():
        own = {str(macro).lower(): value for macro, value in macros.items()}
        if own.keys() - known or "eval_file" not in own:
            raise ValueError(
                f"The task {name!r} of EVAL_TASKS has {list(macros)}. It needs EVAL_FILE, and may "
                f"have {', '.join(sorted(known)).upper()}."
            )
        changes.append((task_name(str(name)), own))
    return changes
