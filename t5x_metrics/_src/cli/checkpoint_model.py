"""The default `MODEL` of the commands that start from a checkpoint."""

from typing import Any

import gin

from t5x_metrics._src.cli.arguments import require_path
from t5x_metrics._src.interop.gin.files import is_set_by_user
from t5x_metrics._src.interop.gin.internals import unevaluated_macro
from t5x_metrics._src.models.checkpoints import open_described
from t5x_metrics._src.models.protocol import Model
from t5x_metrics._src.models.t5.model import T5Model

_T5_DROPOUT_RATE = 0.1  # As in t5.gin.
# Left unset, these are not passed, so a family whose model does not know them need not take them.
_OF_THE_CHECKPOINT = ("beam_size", "length_penalty", "repetition_penalty", "generation_config")


def checkpoint_model(checkpoint: str, **settings: Any) -> Model:
    """Builds the model that `checkpoint` describes, with `settings` as its keywords.

    Whatever gin binds for the model's class wins, its `config` included.

    >>> import pathlib, tempfile
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "config.json").write_text('{"model_type": "t5"}')
    ...     type(checkpoint_model(folder, beam_size=4)).__name__
    'T5Model'
    """
    require_path("The checkpoint", checkpoint)
    opened = open_described(checkpoint)
    model_class = opened.family().model
    if model_class is not T5Model and _has_t5s_dropout_rate():
        settings.pop("dropout_rate", None)
        with gin.unlock_config():  # So that the run's config.gin repeats the run.
            gin.parse_config("DROPOUT_RATE = None")
    for name in _OF_THE_CHECKPOINT:
        if settings.get(name) is None:
            settings.pop(name, None)
    try:
        settings |= gin.get_bindings(model_class)
    except ValueError as error:
        if "Could not find" not in str(error):  # Else no gin file mentions the class.
            raise
    if "config" not in settings:
        settings["config"] = opened.config()
    return model_class(**settings)


def _has_t5s_dropout_rate() -> bool:
    rate = unevaluated_macro("DROPOUT_RATE")
    return rate == _T5_DROPOUT_RATE and not is_set_by_user("DROPOUT_RATE")
