import sys

import gin
import pytest

from t5x_metrics import cli
from tests.processes import ROOT


@pytest.fixture
def command(capsys, monkeypatch):
    """Runs the command line in this process, and returns what it printed."""
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(*arguments, status=0):
        gin.clear_config()
        gin.config._IMPORTS.clear()
        actual = cli.main(list(map(str, arguments)))
        printed = "".join(capsys.readouterr())
        assert actual == status, printed
        return printed

    yield run
    gin.clear_config()
