"""Checks on what gin gives to the commands."""

import os

from t5x_metrics._src.interop.t5x.models import is_t5x_model
from t5x_metrics._src.models.protocol import Model, check_model


def open_model(model: Model) -> Model:
    check_model(model)
    if not is_t5x_model(model):
        return model
    from t5x_metrics import t5x_plugin

    return t5x_plugin.adapt_model(model)


def require_path(name: str, value: object) -> None:
    if not value or not isinstance(value, str | os.PathLike):
        raise ValueError(f"{name} must be a path, not {value!r}.")
