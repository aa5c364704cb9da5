"""The fault harness is for long use by hand. This keeps it working."""

import sys

import pytest

from tests import processes


@pytest.mark.slow
def test_a_few_faults_change_nothing():
    flags = ["--faults=3", "--steps=130", "--disk=limit"]
    printed = processes.run([sys.executable, "-m", "benchmarks.faults", *flags])
    assert "3 faults changed none of" in printed
