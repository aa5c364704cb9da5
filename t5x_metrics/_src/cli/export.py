"""The `export` command."""

import argparse
from typing import Any

from t5x_metrics import models
from t5x_metrics._src.base.console import print_line


def add_commands(commands: Any) -> None:
    summary = "a T5 as a Hugging Face folder"
    command = commands.add_parser(
        "export", help=f"write {summary}", description=f"Write {summary}.", allow_abbrev=False
    )
    add = command.add_argument
    add("checkpoint", help="a run, RUN/checkpoints/STEP, or a T5X checkpoint")
    add("--output", required=True, metavar="DIR", help="a new or empty folder")
    add("--vocabulary", metavar="PATH", help="a SentencePiece model (default: the checkpoint's)")
    command.set_defaults(run=_run)


def _run(flags: argparse.Namespace) -> None:
    files = models.export(flags.checkpoint, flags.output, flags.vocabulary)
    print_line(f"Wrote {', '.join(files)} to {flags.output}.")
    if "spiece.model" not in files:
        print_line("It has no tokeniser: the checkpoint has none, and --vocabulary is not set.")
