"""The `t5x-metrics` command."""

import argparse
import os
import sys
import traceback
from collections.abc import Sequence

import jax

from t5x_metrics._src.cli import configured, export, reports
from t5x_metrics._src.cli.messages import printing_notes, report_error, set_library_logging


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status.

    The status is 0 for success, 1 for an error or a run that diverged, 2 for unknown flags, and
    130 or 143 after Ctrl-C or SIGTERM.

    >>> main(["train", "--gin_file=no_such_file.gin"])
    1
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    takes_gin = bool(arguments) and arguments[0] in configured.COMMANDS
    overrides = _take_overrides(arguments) if takes_gin else []
    flags = _parser().parse_args(arguments, argparse.Namespace(overrides=overrides))
    set_library_logging(flags.verbose)
    try:
        with printing_notes():
            flags.run(flags)
        status = 0
    except KeyboardInterrupt:
        status = 130
    except SystemExit as exit_request:
        if not isinstance(exit_request.code, int):
            raise
        status = exit_request.code
    except Exception as error:
        traceback.print_exc() if flags.traceback else report_error(error)
        if jax.distributed.is_initialized():
            # A normal exit would wait for the other processes, which may be waiting for this one.
            sys.stdout.flush()
            os._exit(1)
        status = 1
    return status


def _take_overrides(arguments: list[str]) -> list[tuple[str, str]]:
    """Removes each `--gin.NAME=value` or `--gin.NAME value` from `arguments`."""
    overrides = []
    while found := [i for i, argument in enumerate(arguments) if argument.startswith("--gin.")]:
        name, equals, value = arguments.pop(found[0]).removeprefix("--gin.").partition("=")
        if not equals:
            if found[0] == len(arguments) or arguments[found[0]].startswith("--"):
                _parser().error(f"--gin.{name} needs a value: --gin.{name}=...")
            value = arguments.pop(found[0])
        overrides.append((name, value))
    return overrides


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("t5x-metrics", description="Train and evaluate JAX models.")
    commands = parser.add_subparsers(dest="command", required=True)
    for module in (configured, export, reports):
        module.add_commands(commands)
    for command in commands.choices.values():
        add = command.add_argument
        add("--traceback", action="store_true", help="show an error's whole traceback")
        add("--verbose", action="store_true", help="show the libraries' logs")
    return parser
