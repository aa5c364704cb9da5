"""The `t5x-metrics` command."""

import atexit
import gc
import importlib
import os
import sys
import traceback
from collections.abc import Sequence

from t5x_metrics._src.cli import flags as command_line


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command line, and returns its exit status.

    The status is 0 for success, 1 for an error or a run that diverged, 2 for unknown flags, and
    130 or 143 after Ctrl-C or SIGTERM.

    >>> main(["train", "--gin_file=no_such_file.gin"])
    1
    """
    flags = command_line.parse(sys.argv[1:] if argv is None else argv)
    if argv is None:  # The process is ours alone.
        _collect_garbage_rarely()
    # Imported only now, so that `--help` waits for nothing.
    from t5x_metrics._src.cli import messages

    messages.set_library_logging(flags.verbose)
    module, function = command_line.COMMANDS[flags.command].entry_point.split(":")
    try:
        with messages.printing_notes():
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
