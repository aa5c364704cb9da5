"""Shows this package's log records as plain lines, and keeps its libraries quiet."""

import contextlib
import logging
import os
import warnings
from collections.abc import Iterator

from t5x_metrics._src.base.console import in_notebook, print_note

_NOISY_LOGGERS = ("absl", "tensorflow", "huggingface_hub", "jax._src.xla_bridge")


class _Notes(logging.Handler):
    def __init__(self, prints_warnings: bool) -> None:
        super().__init__()
        self._prints_warnings = prints_warnings

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.WARNING:
            print_note(record.getMessage())
        elif self._prints_warnings:
            print_note(f"warning: {record.getMessage()}")
        else:
            logging.root.handle(record)


@contextlib.contextmanager
def printing_notes(*, warnings_too: bool = True) -> Iterator[None]:
    """Warnings that are not printed go where they otherwise would."""
    ours = logging.getLogger("t5x_metrics")
    handlers, propagate, level = ours.handlers, ours.propagate, ours.level
    ours.handlers, ours.propagate = [_Notes(warnings_too)], False
    ours.setLevel(logging.INFO)
    try:
        yield
    finally:
        ours.handlers, ours.propagate = handlers, propagate
        ours.setLevel(level)


def notes_unless_configured() -> contextlib.AbstractContextManager[None]:
    """For a call from Python. A program that has chosen what to do with these records keeps it."""
    ours = logging.getLogger("t5x_metrics")
    if ours.handlers or ours.level or logging.root.level != logging.WARNING:
        return contextlib.nullcontext()
    return printing_notes(warnings_too=in_notebook())


def silence_libraries() -> None:
    """Call before TensorFlow is imported."""
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")  # Else it prints a notice, at any level.
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    for name in _NOISY_LOGGERS:
        logging.getLogger(name).addFilter(_is_fatal)


def silence_libraries_in_a_notebook() -> None:
    """Unless its author has asked for logs."""
    if in_notebook() and logging.root.level >= logging.WARNING:
        silence_libraries()
        warnings.filterwarnings("ignore", message="IProgress not found")  # tqdm's, on import.


def _is_fatal(record: logging.LogRecord) -> bool:
    return record.levelno > logging.ERROR
