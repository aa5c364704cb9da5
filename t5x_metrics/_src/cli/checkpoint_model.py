"""The default `MODEL` of the commands that start from a checkpoint."""

from typing import Any

import gin

from t5x_metrics._src.cli.arguments import require_path
from t5x_metrics._src.models.checkpoints import open_described
from t5x_metrics._src.models.protocol import Model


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
    try:
        settings |= gin.get_bindings(model_class)
    except ValueError as error:
        if "Could not find" not in str(error):  # Else no gin file mentions the class.
            raise
    if "config" not in settings:
        settings["config"] = opened.config()
    return model_class(**settings)
