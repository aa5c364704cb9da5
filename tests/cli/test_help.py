"""`--help` stays true to the flags and the gin files."""

import re
import shlex

import pytest

from t5x_metrics._src.cli import flags
from tests.compatibility import interface

GIN_FILES = {"train": "finetune", "eval": "eval", "infer": "infer", "score": "score"}


@pytest.fixture
def help_of(capsys):
    def shown(command):
        with pytest.raises(SystemExit):
            flags.parse([command, "--help"])
        return capsys.readouterr().out

    return shown


def macros_of(command):
    bindings = interface.gin_bindings(interface.CONFIGS / f"{GIN_FILES[command]}.gin")
    references = interface.references_in(list(bindings.values()))
    return {name[1:] for name in references if re.fullmatch(r"%[A-Z_0-9]+", name)}


@pytest.mark.parametrize("command", flags.COMMANDS)
def test_each_example_is_a_valid_command(help_of, command):
    examples = help_of(command).partition("example:\n")[2].partition("\n\n")[0]
    assert examples
    for line in examples.replace("\\\n", "").strip().splitlines():
        parsed = flags.parse(shlex.split(line)[1:])
        assert parsed.command == command
        assert all(name in macros_of(command) for name, _ in parsed.overrides)


@pytest.mark.parametrize("command", GIN_FILES)
def test_the_macros_exist_and_training_lists_them_all(help_of, command):
    listed = set(
        re.findall(r"\b[A-Z][A-Z_0-9]+\b", help_of(command).partition("--gin_bindings:")[2])
    )
    assert listed and listed <= macros_of(command)
    if command == "train":
        assert listed == macros_of(command)


def test_the_manual_has_every_macro():
    page = (interface.CONFIGS.parent / "docs/configuration.md").read_text()
    macros = set().union(*map(macros_of, GIN_FILES))
    assert not {name for name in macros if f"`{name}`" not in page}
