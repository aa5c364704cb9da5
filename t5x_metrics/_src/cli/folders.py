"""The commands that take folders, and no gin file: `compare`, `table`, `report` and `export`."""

import argparse
import json
from collections.abc import Mapping, Sequence
from typing import Any

from t5x_metrics import models, reports
from t5x_metrics._src.base.console import print_line, print_note, printable
from t5x_metrics._src.base.json_lines import spell_non_finite

_WORSE = 3  # An exit status.


def compare(flags: argparse.Namespace) -> None:
    runs = [run for run in (flags.a, flags.b, *flags.more) if run is not None]
    sides = _settings(runs, flags.vs)
    if len(sides) != 2:
        raise ValueError(
            "`compare` takes two runs, as in `compare A B`, or the seeds of two settings, as in "
            "`compare A1 A2 --vs B1 B2`."
        )
    try:
        comparison = reports.compare(
            *sides,
            tasks=flags.tasks,
            metrics=flags.metrics,
            better=dict(flags.better),
            fail_if_worse=flags.fail_if_worse,
        )
    except reports.WorseError as error:
        _print_comparison(error.comparison, flags.json)
        raise SystemExit(_WORSE) from None
    _print_comparison(comparison, flags.json)


def _print_comparison(comparison: Mapping[str, Any], as_json: bool) -> None:
    print(json.dumps(spell_non_finite(comparison), indent=2) if as_json else comparison)


def table(flags: argparse.Namespace) -> None:
    found = reports.table(flags.runs, names=flags.names, tasks=flags.tasks, metrics=flags.metrics)
    print(found.as_format(flags.format))
    for note in found.notes if flags.format in ("csv", "json") else ():  # These have no place.
        print_note(note)


def report(flags: argparse.Namespace) -> None:
    reports.write_report(_settings(flags.runs, flags.vs), flags.output)
    print(printable(f"The report is in {flags.output}."))


def export(flags: argparse.Namespace) -> None:
    from t5x_metrics._src.data.tokenizers import PIECES_FILE, TOKENIZER_FILE

    files = models.export(flags.checkpoint, flags.output, flags.vocabulary, adapter=flags.adapter)
    print_line(f"Wrote {', '.join(files)} to {flags.output}.")
    if PIECES_FILE not in files and TOKENIZER_FILE not in files:
        print_line("It has no tokeniser: the checkpoint has none, and --vocabulary is not set.")


def _settings(runs: list[str], others: list[list[str]]) -> Sequence[str | list[str]]:
    """Each a run or, with `--vs`, a list of seeds."""
    return [runs, *others] if others else runs
