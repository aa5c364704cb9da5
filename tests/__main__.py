"""The entry point of Bazel's test target."""

import os
import sys

import pytest

from tests.processes import ROOT

if __name__ == "__main__":
    # The processes that tests start get neither Bazel's import path nor its PYTHONSAFEPATH.
    os.environ["PYTHONPATH"] = str(ROOT)
    os.environ.pop("PYTHONSAFEPATH", None)
    sys.exit(pytest.main(sys.argv[1:]))
