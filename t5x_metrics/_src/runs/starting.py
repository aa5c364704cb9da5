"""Readies a folder for a run that starts or resumes, and destroys nothing that will be missed."""

import logging
from typing import NamedTuple

from etils import epath

from t5x_metrics._src.runs import folder as run_folder
from t5x_metrics._src.runs.aside import Aside
from t5x_metrics._src.runs.checkpoints import Found
from t5x_metrics._src.runs.config import ConfigChanges
from t5x_metrics._src.runs.layout import INFERENCE_EVAL, TRAIN, TRAINING_EVAL
from t5x_metrics._src.runs.rollback import last_logged_step, roll_back_run
from t5x_metrics._src.runs.stamp import read_stamp

_logger = logging.getLogger(__name__)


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


def prepare_new_run(folder: epath.Path) -> None:
    """Writes the run's files. The logs and config of an earlier run there are kept aside."""
    aside = Aside(folder)
    if any((folder / name).exists() for name in (TRAIN, TRAINING_EVAL, INFERENCE_EVAL)):
        run_folder.set_files_aside(folder, aside)
    roll_back_run(folder, last_logged=-1, last_evaluated=-1, aside=aside)
    if aside.folder.exists():
        _logger.warning(
            "%s has no checkpoint, so its run starts over. The old logs are in %s.",
            folder,
            aside.folder,
        )
    run_folder.write_files(folder)


def prepare_resumed_run(folder: epath.Path, resumption: Resumption) -> None:
    """Removes what came after the restored checkpoint, and writes the run's files."""
    step, damaged = resumption.found
    changes = run_folder.config_changes(folder)
    _report(changes, will_train=resumption.will_train)
    aside = Aside(folder)
    for damaged_step, problem in damaged.items():
        checkpoint = folder / run_folder.CHECKPOINTS / str(damaged_step)
        aside.move(checkpoint)
        _logger.warning(
            "%s. That checkpoint is now %s, and the run goes back to step %d.",
            problem,
            aside.place_of(checkpoint),
            step,
        )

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

    if resumption.will_train:  # Else the config would be one that never ran.
        if changes.changed or changes.new_macros:
            run_folder.keep_config(folder, until=step)
        run_folder.write_files(folder)
    elif read_stamp(folder) is None:
        run_folder.write_stamp(folder)


def _report(changes: ConfigChanges, *, will_train: bool) -> None:
    if changes.changed and will_train:
        _logger.warning("The config has changed:\n%s", "\n".join(changes.changed))
    elif changes.changed:
        _logger.warning(
            "The run is finished, so these changes train nothing. For that, use a new "
            "MODEL_DIR.\n%s",
            "\n".join(changes.changed),
        )
    if changes.new_macros:
        _logger.info(
            "Settings that the run did not have before: %s.", ", ".join(changes.new_macros)
        )
