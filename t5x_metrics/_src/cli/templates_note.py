"""Points out an evaluation whose texts are not made as those that the run trained on."""

import ast
import logging

from t5x_metrics._src.cli.data.config import DataConfig
from t5x_metrics._src.data.files.templates import without_columns
from t5x_metrics._src.runs.config import CONFIG, bindings_of
from t5x_metrics._src.runs.folder import find_checkpoint

_logger = logging.getLogger(__name__)


def note_other_templates(checkpoint: str, data: DataConfig) -> None:
    """Column names may differ between files, so only the text around them is compared."""
    saved = find_checkpoint(checkpoint)
    if saved is None or not data.eval_file or not (config := saved.parent.parent / CONFIG).exists():
        return
    bindings = bindings_of(config.read_text())
    if bindings.get("TRAIN_FILE", "None") == "None":
        return
    templates = {"INPUT_TEMPLATE": data.input_template, "TARGET_TEMPLATE": data.target_template}
    for macro, now in templates.items():
        try:
            then = ast.literal_eval(bindings[macro])
        except (KeyError, ValueError, SyntaxError):  # It was set by a reference.
            continue
        are_texts = isinstance(now, str) and isinstance(then, str)
        if are_texts and without_columns(now) != without_columns(then):
            _logger.warning("%s is %r, but the run trained on %r.", macro, now, then)
