"""Readies a folder for a run that starts or resumes, and destroys nothing that will be missed."""

import functools
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from etils import epath

from t5x_metrics._src.base import migration
from t5x_metrics._src.runs import folder as run_folder
from t5x_metrics._src.runs.aside import Aside
from t5x_metrics._src.runs.checkpoints import Found, latest_header, steps_without_progress
from t5x_metrics._src.runs.config import stored_value
from t5x_metrics._src.runs.layout import CHECKPOINTS, PROGRESS, STAMP, read_stamp
from t5x_metrics._src.runs.logs import last_logged_step, roll_back_run

_logger = logging.getLogger(__name__)
Files = Mapping[str, bytes]  # Those that say how a run is made, by their names in its folder.


class Resumption(NamedTuple):
    """What a restored run is about to do.

    Attributes:
      found: the checkpoint that it restored.
      will_train: whether it has steps left.
      will_evaluate_first: whether that step's evaluation is still to do.
      reach_of_a_kill: the latest step that a run can have logged without a later checkpoint.
    """

    found: Found
    will_train: bool
    will_evaluate_first: bool
    reach_of_a_kill: float


def latest_record(folder: epath.Path) -> dict[str, Any] | None:
    """The header of the run's latest checkpoint, with its `start` and its `keep_checkpoints`."""
    header = latest_header(folder / CHECKPOINTS)
    return header and migration.with_settings(header, functools.partial(stored_value, folder))


def checkpoints_to_keep(folder: epath.Path, default: int) -> int | None:
    """For a start that does not say. It must not remove those that the run was told to keep."""
    record = latest_record(folder)
    before = record["keep_checkpoints"] if record else default
    return None if before is None else max(before, default)


def prepare_new_run(folder: epath.Path, files: Files) -> None:
    """Writes the run's files. The logs and config of an earlier run there are kept aside."""
    aside = Aside(folder)
    has_logged = last_logged_step(folder) > 0
    if (folder / STAMP).exists():
        run_folder.set_files_aside(folder, aside, files)
    roll_back_run(folder, last_logged=-1, last_evaluated=-1, aside=aside)
    if aside.folder.exists():
        _logger.log(
            logging.WARNING if has_logged else logging.INFO,
            "%s has no checkpoint, so its run starts over. The old logs are in %s.",
            folder,
            aside.folder,
        )
    run_folder.write_files(folder, files)


def refuse_changes_to_a_finished_run(folder: epath.Path, files: Files) -> None:
    """Its results would pass for those of the new settings."""
    if changes := run_folder.config_changes(folder, files).of_training:
        raise ValueError(
            f"The run in {folder} is finished, so these changes would train nothing. Use a new "
            "`model_dir` (MODEL_DIR), or raise `train_steps` or `epochs` to go on with them.\n"
            + "\n".join(changes)
        )


def prepare_resumed_run(folder: epath.Path, resumption: Resumption, files: Files) -> None:
    """Removes what came after the restored checkpoint, and writes the run's files."""
    step, damaged = resumption.found
    changes = run_folder.config_changes(folder, files)
    if changes.changed and resumption.will_train:
        level = logging.WARNING if changes.of_training else logging.INFO
        _logger.log(level, "The config has changed:\n%s", "\n".join(changes.changed))
    if changes.new_macros:
        _logger.info(
            "Settings that the run did not have before: %s.", ", ".join(changes.new_macros)
        )
    aside = Aside(folder)
    for damaged_step, problem in damaged.items():
        checkpoint = folder / CHECKPOINTS / str(damaged_step)
        aside.move(checkpoint)
        _logger.warning(
            "%s. That checkpoint is now %s, and the run goes back to step %d.",
            problem,
            aside.place_of(checkpoint),
            step,
        )
    for earlier in steps_without_progress(folder / CHECKPOINTS):
        missing = folder / CHECKPOINTS / str(earlier) / PROGRESS
        _logger.warning("%s is missing. That checkpoint is of no use, and stays as it is.", missing)

    # After a mere kill, the run logs the same values again.
    is_repeated = (
        not damaged
        and not changes.changed
        and last_logged_step(folder) <= resumption.reach_of_a_kill
    )
    roll_back_run(
        folder,
        last_logged=step,
        last_evaluated=step - 1 if resumption.will_evaluate_first else step,
        aside=None if is_repeated else aside,
    )
    if aside.folder.exists():
        _logger.info("What came after step %d is kept in %s.", step, aside.folder)

    if read_stamp(folder) is None and (folder / STAMP).exists():
        aside.copy(folder / STAMP)
        _logger.warning("%s is damaged. It is written again, from the checkpoint.", folder / STAMP)
    if resumption.will_train:  # Else the config would be one that never ran.
        run_folder.keep_replaced_files(folder, step, aside, files)
        run_folder.write_files(folder, files)
    elif read_stamp(folder) is None:
        run_folder.write_stamp(folder)
