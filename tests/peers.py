"""Libraries that the tests compare with, and that are too large to require of everyone."""

import importlib
import os

import pytest


def import_peer(name):
    """Skips the calling test or module without it, unless T5X_METRICS_REQUIRE_PEERS is set."""
    if os.environ.get("T5X_METRICS_REQUIRE_PEERS"):
        return importlib.import_module(name)
    return pytest.importorskip(name, reason=f"{name} is not installed; the `peers` extra has it")
