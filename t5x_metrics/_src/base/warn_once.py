"""Warnings from code that is traced again for each shape of batch."""

import logging
import weakref

_logger = logging.getLogger(__name__)
_given: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()


def warn_once(subject: object, message: str) -> None:
    """Logs `message`, unless it was logged about `subject` before."""
    given = _given.setdefault(subject, set())
    if message not in given:
        given.add(message)
        _logger.warning("%s", message)
