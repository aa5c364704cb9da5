"""A run's folder: its stamp, its lock and its config."""

import contextlib
import json
import logging
import os
import re
from collections.abc import Iterable, Iterator, Mapping

from etils import epath

from t5x_metrics._src.base.files import is_local, write_atomically
from t5x_metrics._src.runs.checkpoints import FORMAT_VERSION, check_format, saved_steps
from t5x_metrics._src.runs.layout import INFERENCE_EVAL, TRAIN, TRAINING_EVAL

_logger = logging.getLogger(__name__)
CHECKPOINTS, CONFIG = "checkpoints", "config.gin"
_STAMP = "run.json"


def is_training_run(folder: epath.Path) -> bool:
    return (folder / _STAMP).exists()


def check_stamp(folder: epath.Path) -> None:
    check_format(json.loads((folder / _STAMP).read_text()), folder)


@contextlib.contextmanager
def claim(folder: epath.Path, files: Iterable[str]) -> Iterator[None]:
    """Holds the folder against other runs, after checking that it is new or one of ours."""
    if is_training_run(folder):
        check_stamp(folder)
    elif folder.exists() and not folder.is_dir():
        raise ValueError(f"{folder} is a file. MODEL_DIR must be a folder.")
    elif not saved_steps(folder / CHECKPOINTS):
        for name in (TRAIN, TRAINING_EVAL, INFERENCE_EVAL, CHECKPOINTS, *files):
            path = folder / name
            if any(path.iterdir()) if path.is_dir() else path.exists():
                raise ValueError(
                    f"{folder} holds `{name}` from something other than a t5x_metrics training "
                    "run, which training would overwrite. Use a new MODEL_DIR."
                )
    if not is_local(folder) or os.name != "posix":
        yield
        return
    import fcntl

    folder.mkdir(parents=True, exist_ok=True)
    # The system releases this lock however the process ends.
    with open(folder / ".lock", "a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError(
                f"Another run is training in {folder}. Stop it, or use another MODEL_DIR."
            ) from None
        except OSError as error:
            _logger.warning("Cannot lock %s against a second run: %s", folder, error)
        yield


def write_files(folder: epath.Path, files: Mapping[str, bytes], resumed_at: int | None) -> None:
    """Stamps the folder and writes `files`. On a resume, says what changed in the config."""
    config = folder / CONFIG
    if resumed_at is not None and CONFIG in files and config.exists():
        before = config.read_bytes()
        if changes := config_changes(before.decode(), files[CONFIG].decode()):
            _logger.warning("The config has changed:\n%s", "\n".join(changes))
            earlier = folder / f"config-until-{resumed_at}.gin"
            if not earlier.exists():
                write_atomically(earlier, before)
    stamp = json.dumps({"format_version": FORMAT_VERSION}).encode()
    for name, content in {_STAMP: stamp, **files}.items():
        write_atomically(folder / name, content)


def config_changes(old_config: str, new_config: str) -> list[str]:
    old, new = bindings_of(old_config), bindings_of(new_config)
    changed = [key for key in {**old, **new} if old.get(key) != new.get(key)]
    return [f"  {key}: {old.get(key, 'unset')} -> {new.get(key, 'unset')}" for key in changed]


def bindings_of(config: str) -> dict[str, str]:
    """Each binding's text, in a config as gin prints it."""
    one_per_line = re.sub(r" ?\\?\n +", " ", config)
    return dict(re.findall(r"^([\w./]+) = (.*)$", one_per_line, re.MULTILINE))


def find_checkpoint(path: epath.PathLike) -> epath.Path | None:
    """Takes a run's folder, its `checkpoints` or one step there, and returns one checkpoint."""
    folder = epath.Path(os.path.realpath(path) if os.path.islink(path) else path)
    if folder.name.isdigit() and int(folder.name) in saved_steps(folder.parent):
        return folder
    for directory in (folder, folder / CHECKPOINTS):
        if steps := saved_steps(directory):
            return directory / str(steps[-1])
    if is_training_run(folder):
        raise ValueError(f"The run in {folder} has no checkpoint yet.")
    if folder.parent.name == CHECKPOINTS and (steps := saved_steps(folder.parent)):
        raise ValueError(f"There is no checkpoint {folder}. The saved steps are {steps}.")
    return None
