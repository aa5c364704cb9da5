"""The `t5x-metrics` command."""

import argparse
import os
import re
import sys
import traceback
from collections.abc import Sequence
from typing import Any

import gin
import jax

from t5x_metrics.cli import _gin_files
from t5x_metrics.cli._commands import run_evaluation, run_training
from t5x_metrics.cli._gin_checks import check_config
from t5x_metrics.cli._messages import printing_notes, report_error, set_library_logging
from t5x_metrics.summaries._processes import gather

_COMMANDS: dict[str, tuple[Any, str, str]] = {
    "train": (run_training, "train.gin", "train a model, or resume the run in MODEL_DIR"),
    "eval": (run_evaluation, "eval.gin", "evaluate a checkpoint"),
}


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status.

    The status is 0 for success, 1 for an error or a run that diverged, 2 for unknown flags, and
    130 or 143 after Ctrl-C or SIGTERM.

    >>> main(["train", "--gin_file=no_such_file.gin"])
    1
    """
    arguments = list(sys.argv[1:] if argv is None else argv)
    overrides = _take_overrides(arguments)
    flags = _parser().parse_args(arguments)
    set_library_logging(flags.verbose)
    try:
        with printing_notes():
            status = _run(flags, overrides)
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


def _run(flags: argparse.Namespace, overrides: Sequence[tuple[str, str]]) -> int:
    command, base_file, _ = _COMMANDS[flags.command]
    bindings = [*flags.gin_bindings, *(_gin_files.flag_to_binding(*pair) for pair in overrides)]
    _join_processes(flags)  # First: a module that gin imports may already use the devices.
    search_paths = [path for paths in flags.gin_search_paths for path in paths.split(",")]
    _gin_files.parse(flags.gin_file, search_paths, bindings)
    check_config(command, base_file, [binding.partition("=")[0].strip() for binding in bindings])
    result = gin.get_configurable(command)()
    gather(None)  # No process leaves while another still writes.
    if getattr(result, "diverged", False):
        raise ValueError(
            "Training ended on values that are not finite. Check the data at the step named "
            "above, or start a new MODEL_DIR from this run with a lower LEARNING_RATE."
        )
    return 0


def _join_processes(flags: argparse.Namespace) -> None:
    given = [flags.coordinator_address, flags.process_count, flags.process_index]
    if not flags.multiprocess and given == [None] * 3:
        return
    if not flags.multiprocess and None in given:
        raise ValueError(
            "Give all of --coordinator_address, --process_count and --process_index, or "
            "--multiprocess to take the missing ones from Slurm, Open MPI or a TPU pod."
        )
    address = flags.coordinator_address
    if address is not None and not re.fullmatch(r".+:\d+", address):
        raise ValueError(f"--coordinator_address must be HOST:PORT, not {address!r}.")
    is_loopback = address is not None and address.startswith(("127.", "localhost:", "[::1]:"))
    jax.distributed.initialize(
        address,
        flags.process_count,
        flags.process_index,
        cluster_detection_method=None if flags.multiprocess else "deactivate",
        heartbeat_timeout_seconds=flags.process_timeout,
        coordinator_bind_address=address if is_loopback else None,
    )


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
    for name, (_, _, summary) in _COMMANDS.items():
        command = commands.add_parser(
            name,
            help=summary,
            description=f"{summary[0].upper()}{summary[1:]}.",
            epilog="--gin.NAME=value sets a macro or a binding, after files and --gin_bindings.",
            allow_abbrev=False,
        )
        add = command.add_argument
        for flag, metavar, text in [
            ("--gin_file", "FILE", "a gin file, or a shipped one's bare name; later ones win"),
            ("--gin_search_paths", "DIRS", "comma-separated folders of gin files and modules"),
            ("--gin_bindings", "BINDING", "a line of gin"),
        ]:
            add(flag, action="append", default=[], metavar=metavar, help=f"{text} (repeatable)")
        add("--coordinator_address", metavar="HOST:PORT", help="where process 0 listens")
        add("--process_count", type=int, metavar="N", help="how many processes run together")
        add("--process_index", type=int, metavar="I", help="this one, from 0")
        add("--multiprocess", action="store_true", help="take those three from the cluster")
        timeout = "seconds until a silent process counts as dead (default: 60)"
        add("--process_timeout", type=int, default=60, metavar="S", help=timeout)
        add("--traceback", action="store_true", help="show an error's whole traceback")
        add("--verbose", action="store_true", help="show the libraries' logs")
    return parser
