"""What the command says: its own notes, errors in a few lines, and none of its libraries' noise."""

import argparse
import difflib
import logging
import os
import re
import sys
import sysconfig
import traceback
import warnings

import t5x_metrics
from t5x_metrics._src.base.console import printable, silence_libraries


def announce(flags: argparse.Namespace) -> None:
    """Says something before the libraries load, unless another process may be the one to speak."""
    is_first = hasattr(flags, "multiprocess") and not flags.multiprocess and not flags.process_index
    if is_first:
        print(f"Starting {flags.command}: loading JAX and the config.", file=sys.stderr, flush=True)


def set_library_logging(verbose: bool) -> None:
    if verbose:
        logging.basicConfig(level=logging.INFO)
        return
    silence_libraries()
    for category in (DeprecationWarning, FutureWarning):
        warnings.filterwarnings("ignore", category=category)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


def process_among_several() -> int | None:
    """This process's index, if it has joined others. It does not import JAX to find out."""
    jax = sys.modules.get("jax")
    return jax.process_index() if jax and jax.distributed.is_initialized() else None


def report_error(error: Exception) -> None:
    lines = _explain(error).splitlines()
    shown = lines if len(lines) <= 8 else [*lines[:8], "..."]
    frames = traceback.extract_tb(error.__traceback__)
    libraries = os.path.dirname(t5x_metrics.__file__), *sysconfig.get_paths().values()
    theirs = [
        f for f in frames if os.path.isfile(f.filename) and not f.filename.startswith(libraries)
    ]
    if theirs:
        shown.append(f"  at {theirs[-1].filename}, line {theirs[-1].lineno}: {theirs[-1].line}")
    if theirs or not isinstance(
        error, ValueError | TypeError | OSError | RuntimeError | SyntaxError | ImportError
    ):
        shown[0] = f"{type(error).__name__}: {shown[0]}"
        shown.append("Add --traceback to see all of it.")
    process = process_among_several()
    where = "" if process is None else f" in process {process}"
    print(printable("\n".join([f"error{where}: {shown[0]}", *shown[1:]])), file=sys.stderr)


def _explain(error: Exception) -> str:
    if isinstance(error, SyntaxError) and not str(error.filename).endswith(".py"):
        where = f"{error.filename}, line {error.lineno}" if error.filename else "a binding"
        return (
            f"gin cannot read {where}:\n  {(error.text or '').strip()}\n"
            "A function or class needs an `@` before its name, a macro a `%`, and text quotes."
        )
    text = re.sub(r"\n\s*In call to configurable .*", "", str(error)).strip() or repr(error)
    text = re.sub(r"\n\s*In bindings string line \d+", "", text)
    if unknown := re.match(r"Configurable '(.+)' doesn't have a parameter named '(\w+)'", text):
        text += _suggest_parameter(*unknown.groups())
    if isinstance(error, ModuleNotFoundError):
        text += "\nInstall it, or add its folder to --gin_search_paths."
    return text


def _suggest_parameter(selector: str, name: str) -> str:
    from t5x_metrics._src.interop.gin.internals import parameters_of

    parameters = parameters_of(selector)
    close = difflib.get_close_matches(name, parameters, n=1)
    return f"\nDid you mean {close[0]}?" if close else f"\nIt has: {', '.join(parameters)}."
