"""The `t5x-metrics` command."""

import argparse
import atexit
import gc
import importlib
import os
import signal
import sys
import traceback
from collections.abc import Sequence

from t5x_metrics._src.base.signals import acknowledge, guarded_outputs, listening
from t5x_metrics._src.cli import flags as command_line


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status.

    The status is 0 for success, 1 for an error or a run that diverged, 2 for unknown flags, and
    130, 143, 129 or 141 after Ctrl-C, SIGTERM, SIGHUP or a closed pipe.

    >>> main(["train", "--gin_file=no_such_file.gin"])
    1
    """
    flags = command_line.parse(sys.argv[1:] if argv is None else argv)
    if argv is None:  # The process is ours alone.
        _collect_garbage_rarely()
        if flags.command == "score":  # A run may be training on this machine's accelerators.
            os.environ["JAX_PLATFORMS"] = "cpu"
    with guarded_outputs() as output_is_closed, listening(_acknowledge_ctrl_c):
        status = _run(flags)
    if status == 0 and output_is_closed():
        return 128 + signal.SIGPIPE
    return status


def _acknowledge_ctrl_c(number: int) -> None:
    if number == signal.SIGINT:
        acknowledge("Stopping.")


def _run(flags: argparse.Namespace) -> int:
    # Imported only now, so that `--help` waits for nothing.
    from t5x_metrics._src.base.console import printing_notes
    from t5x_metrics._src.cli import messages

    messages.set_library_logging(flags.verbose)
    module, function = command_line.COMMANDS[flags.command].entry_point.split(":")
    try:
        with printing_notes():
            messages.announce(flags)
            getattr(importlib.import_module(f"{__package__}.{module}"), function)(flags)
    except KeyboardInterrupt:
        return 130
    except SystemExit as exit_request:
        if not isinstance(exit_request.code, int):
            raise
        return exit_request.code
    except Exception as error:
        if flags.traceback:
            traceback.print_exc()
        else:
            messages.report_error(error)
        if messages.process_among_several() is not None:
            # A normal exit would wait for the other processes, which may be waiting for this one.
            sys.stdout.flush()
            os._exit(1)
        return 1
    return 0


def _collect_garbage_rarely() -> None:
    """Importing and tracing make many objects that live on, which Python would scan many times."""
    gc.set_threshold(50_000)
    atexit.register(gc.freeze)
