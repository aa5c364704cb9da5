"""The `export` command."""

import argparse

from t5x_metrics._src.base.console import print_line
from t5x_metrics._src.data.tokenizers import PIECES_FILE, TOKENIZER_FILE
from t5x_metrics._src.models.export import export


def run(flags: argparse.Namespace) -> None:
    files = export(flags.checkpoint, flags.output, flags.vocabulary, adapter=flags.adapter)
    print_line(f"Wrote {', '.join(files)} to {flags.output}.")
    if PIECES_FILE not in files and TOKENIZER_FILE not in files:
        print_line("It has no tokeniser: the checkpoint has none, and --vocabulary is not set.")
