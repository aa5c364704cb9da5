"""The `compare` and `report` commands. They read folders, and use no device."""

import argparse
import json
from collections.abc import Sequence

from t5x_metrics import reports
from t5x_metrics._src.base.console import printable
from t5x_metrics._src.base.json_lines import spell_non_finite


def compare(flags: argparse.Namespace) -> None:
    runs = [run for run in (flags.a, flags.b, *flags.more) if run is not None]
    sides = _settings(runs, flags.vs)
    if len(sides) != 2:
        raise ValueError(
            "`compare` takes two runs, as in `compare A B`, or the seeds of two settings, as in "
            "`compare A1 A2 --vs B1 B2`."
        )
    comparison = reports.compare(*sides)
    if flags.json:
        print(json.dumps(spell_non_finite(comparison), indent=2, allow_nan=False))
        return
    print(comparison)


def report(flags: argparse.Namespace) -> None:
    reports.write_report(_settings(flags.runs, flags.vs), flags.output)
    print(printable(f"The report is in {flags.output}."))


def _settings(runs: list[str], others: list[list[str]]) -> Sequence[str | list[str]]:
    """Each a run or, with `--vs`, a list of seeds."""
    return [runs, *others] if others else runs
