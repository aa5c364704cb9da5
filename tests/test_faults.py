"""The fault harness is for long use by hand. This keeps it working."""

import re
import sys

import pytest

from tests import processes


@pytest.mark.slow
def test_a_few_faults_change_nothing():
    flags = ["--seed=5", "--faults=3", "--steps=130", "--disk=limit"]
    printed = processes.run([sys.executable, "-m", "benchmarks.faults", *flags])
    assert "3 faults changed none of" in printed
    assert re.search(r"^[1-9] starts resumed", printed, re.MULTILINE)  # Else it proves little.
