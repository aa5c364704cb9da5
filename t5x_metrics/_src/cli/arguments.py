"""Checks on what gin gives to the commands."""

import os

from etils import epath

from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.interop.gin.files import HEADER
from t5x_metrics._src.interop.t5x.models import is_t5x_model
from t5x_metrics._src.models.protocol import Model, check_model
from t5x_metrics._src.runs import folder as run_folder


def open_model(model: Model) -> Model:
    check_model(model)
    if not is_t5x_model(model):
        return model
    from t5x_metrics import t5x_plugin

    return t5x_plugin.adapt_model(model)


def require_path(name: str, value: object) -> None:
    if not value or not isinstance(value, str | os.PathLike):
        raise ValueError(f"{name} must be a path, not {value!r}.")


def output_folder(name: str, path: epath.PathLike) -> epath.Path:
    """Returns the folder, unless writing a `config.gin` there would destroy another's."""
    require_path(name, path)
    folder = to_path(path)
    config = folder / run_folder.CONFIG
    is_run = run_folder.is_training_run(folder)
    if is_run or (config.exists() and not config.read_text().startswith(HEADER)):
        problem = "is a training run" if is_run else f"has a {config.name} of its own"
        raise ValueError(
            f"{folder} {problem}, which this command would overwrite. "
            f"Set {name} to another folder, such as {folder / 'results'}."
        )
    return folder
