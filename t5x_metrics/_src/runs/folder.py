"""A run's folder: the files that say how it was made, and finding its checkpoints."""

import contextlib
import json
import os
from collections.abc import Mapping

from etils import epath

from t5x_metrics._src.base.files import files_below, write_atomically
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.runs.aside import Aside
from t5x_metrics._src.runs.checkpoints import (
    DamagedCheckpoint,
    read_header,
    require_none_lost,
    saved_steps,
)
from t5x_metrics._src.runs.config import (
    ARGUMENTS,
    CONFIG,
    CONFIG_HEADER,
    ConfigChanges,
    bindings_of,
    compare_records,
    starts_with,
)
from t5x_metrics._src.runs.layout import (
    CHECKPOINTS,
    FORMAT_VERSION,
    MODEL,
    STAMP,
    is_training_run,
    read_stamp,
)
from t5x_metrics._src.runs.named_steps import folder_and_step

_EARLIER_CONFIGS = ("config-until-", "arguments-until-")


def first_format_version(folder: epath.PathLike) -> int:
    """The version that the run was started with. With no checkpoint, it starts over as new."""
    folder = to_path(folder)
    steps = saved_steps(folder / CHECKPOINTS)
    if not steps:
        return FORMAT_VERSION
    if stamp := read_stamp(folder):
        return stamp["first_format_version"]
    for step in steps:  # The stamp is damaged, or only the checkpoints were copied here.
        with contextlib.suppress(DamagedCheckpoint):
            header = read_header(folder / CHECKPOINTS / str(step))
            return header["first_format_version"]
    return FORMAT_VERSION


def write_stamp(folder: epath.Path) -> None:
    stamp = {"format_version": FORMAT_VERSION, "first_format_version": first_format_version(folder)}
    write_atomically(folder / STAMP, json.dumps(stamp).encode())


def write_files(folder: epath.Path, files: Mapping[str, bytes]) -> None:
    """Stamps the folder, and writes the files that say how the run is made."""
    write_stamp(folder)
    for name, content in files.items():
        write_atomically(folder / name, content)


def set_files_aside(folder: epath.Path, aside: Aside, files: Mapping[str, bytes]) -> None:
    """Keeps what says how an earlier run in this folder was made, which a new one must not use."""
    aside.copy(folder / STAMP)
    names = [ARGUMENTS, MODEL, *([CONFIG] if _has_our_config(folder, files) else [])]
    names += sorted(p.name for p in folder.iterdir() if p.name.startswith(_EARLIER_CONFIGS))
    for name in names:
        if any(files_below(folder / name)):
            aside.move(folder / name)


def _has_our_config(folder: epath.Path, files: Mapping[str, bytes]) -> bool:
    """A run from Python may share its folder with a user's own file of that name."""
    return CONFIG in files or starts_with(folder / CONFIG, CONFIG_HEADER)


def keep_replaced_files(
    folder: epath.Path, until: int, aside: Aside, files: Mapping[str, bytes]
) -> None:
    """Copies the stored files that a resume is about to replace by others.

    A command's config does not describe a run that Python resumes, so it loses its name.
    """
    outdated = [CONFIG] if CONFIG not in files and _has_our_config(folder, files) else []
    for name in [*files, *outdated]:
        stored = folder / name
        if not stored.exists() or (before := stored.read_bytes()) == files.get(name):
            continue
        earlier = folder / f"{stored.stem}-until-{until}{stored.suffix}"
        if name in (CONFIG, ARGUMENTS) and not earlier.exists():
            write_atomically(earlier, before)
        else:
            aside.copy(stored)
        if name in outdated:
            stored.unlink()


def config_changes(folder: epath.Path, files: Mapping[str, bytes]) -> ConfigChanges:
    """How the settings in these files differ from the stored ones."""

    def texts(contents: Mapping[str, bytes]) -> dict[str, str]:
        own = {
            k: x.decode(errors="replace") for k, x in contents.items() if k in (CONFIG, ARGUMENTS)
        }
        return {name: text for name, text in own.items() if bindings_of(text)}

    names = [ARGUMENTS, *([CONFIG] if _has_our_config(folder, files) else [])]
    stored = {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}
    return compare_records(texts(stored), texts(files))


def find_checkpoint(path: epath.PathLike) -> epath.Path | None:
    """Takes a run's folder, its `checkpoints`, one step there, `RUN@100` or `RUN@best`."""
    run, step = folder_and_step(path)
    if step is not None:
        return _checkpoint_at(run, step)
    found = _named_or_latest(path)
    if found is not None and found.name != to_path(path).resolve().name:
        require_none_lost(found.parent, after=int(found.name))
    return found


def _named_or_latest(path: epath.PathLike) -> epath.Path | None:
    folder = to_path(os.path.realpath(path) if os.path.islink(path) else path)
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


def _checkpoint_at(run: epath.Path, step: int) -> epath.Path:
    latest = _named_or_latest(run)
    if latest is None:
        raise ValueError(f"`@{step}` names a step of a t5x_metrics run, and {run} is none.")
    if step not in (steps := saved_steps(latest.parent)):
        raise ValueError(f"{run} has no checkpoint of step {step}. The saved steps are {steps}.")
    return latest.parent / str(step)
