"""Points out an evaluation whose texts are not made as those that the run trained on."""

import ast
import logging
from collections.abc import Mapping
from typing import Any

from t5x_metrics._src.cli.data.config import DataConfig, is_chat
from t5x_metrics._src.data.files.templates import without_columns
from t5x_metrics._src.runs.config import stored_bindings
from t5x_metrics._src.runs.folder import find_checkpoint

_logger = logging.getLogger(__name__)


def note_other_templates(checkpoint: str, data: DataConfig) -> None:
    """Column names may differ between files, so only the text around them is compared."""
    saved = find_checkpoint(checkpoint)
    if saved is None or not data.eval_file:
        return
    bindings = stored_bindings(saved.parent.parent)
    if bindings.get("TRAIN_FILE", "None") == "None":
        return
    if data.objective or bindings.get("OBJECTIVE", "None") != "None":  # Plain text has no form.
        return
    for macro, now in _form_of_texts(data, bindings).items():
        try:
            then = ast.literal_eval(bindings[macro])
        except (KeyError, ValueError, SyntaxError):  # It was set by a reference.
            continue
        if macro.endswith("TEMPLATE"):
            are_texts = isinstance(now, str) and isinstance(then, str)
            differs = are_texts and without_columns(now) != without_columns(then)
        else:
            differs = now != then
        if differs:
            _logger.warning("%s is %r, but the run trained on %r.", macro, now, then)


def _form_of_texts(data: DataConfig, bindings: Mapping[str, str]) -> dict[str, Any]:
    """The macros to compare. `MESSAGES` stands in for the templates, and implies `CHAT`."""
    trained_on_turns = bindings.get("MESSAGES", "None") != "None"
    if trained_on_turns and not is_chat(data):
        _logger.warning("The run trained on chats, and these inputs are none. Set CHAT=True.")
    if trained_on_turns or data.messages:
        return {}
    return {
        "INPUT_TEMPLATE": data.input_template,
        "TARGET_TEMPLATE": data.target_template,
        "CHAT": data.chat,
        "TARGET_SEPARATOR": data.target_separator,
    }
