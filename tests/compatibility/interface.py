"""The names that callers have yet to import from `tests.interface`."""

from tests.interface import *  # noqa: F403
from tests.interface import MODULES, PACKAGE, Source  # noqa: F401
