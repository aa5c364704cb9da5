"""The names that callers have yet to import from `tests.interface`."""

from tests.interface import *  # noqa: F403
