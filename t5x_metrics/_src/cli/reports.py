"""The `compare` and `report` commands. They read folders, and use no device."""

import argparse
import json

from t5x_metrics import reports
from t5x_metrics._src.base.console import format_table, printable
from t5x_metrics._src.base.json_lines import spell_non_finite
from t5x_metrics._src.reports.tables import COMPARISON_COLUMNS, comparison_notes, comparison_rows


def compare(flags: argparse.Namespace) -> None:
    comparison = reports.compare(flags.a, flags.b)
    if flags.json:
        print(json.dumps(spell_non_finite(comparison), indent=2, allow_nan=False))
        return
    lines = [f"{k.upper()}: {comparison[k]['run']}, step {comparison[k]['step']}" for k in "ab"]
    lines += ["", format_table(COMPARISON_COLUMNS, comparison_rows(comparison)), ""]
    sizes = {result["task"]: result["examples"] for result in comparison["results"]}
    lines.append(f"Paired examples: {', '.join(f'{n} of {task}' for task, n in sizes.items())}.")
    print(printable("\n".join([*lines, *comparison_notes(comparison)])))


def report(flags: argparse.Namespace) -> None:
    reports.write_report(flags.runs, flags.output)
    print(printable(f"The report is in {flags.output}."))
