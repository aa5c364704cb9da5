"""The `compare` and `report` commands. They read folders, and use no device."""

import argparse
import json
from typing import Any

from t5x_metrics import reports
from t5x_metrics._src.base.console import format_table, printable
from t5x_metrics._src.base.json_lines import spell_non_finite
from t5x_metrics._src.reports.tables import COMPARISON_COLUMNS, comparison_notes, comparison_rows

_RUN = "a MODEL_DIR or EVAL_OUTPUT_DIR, at its last evaluated step; runs/a@100 names another"


def add_commands(commands: Any) -> None:
    """Adds both to argparse's subparsers. Each sets `run`, which takes the parsed flags."""

    def add(name: str, summary: str) -> argparse.ArgumentParser:
        description = f"{summary[0].upper()}{summary[1:]}."
        return commands.add_parser(name, help=summary, description=description, allow_abbrev=False)

    compare = add("compare", "test the differences between two runs on the same examples")
    compare.add_argument("a", metavar="A", help=_RUN)
    compare.add_argument("b", metavar="B", help="likewise; differences are B - A")
    compare.add_argument("--json", action="store_true", help="print JSON in place of a table")
    compare.set_defaults(run=_compare)

    report = add("report", "write one HTML file about one or more runs")
    report.add_argument("runs", nargs="+", metavar="RUN", help=_RUN)
    output = "the file to write (default: report.html)"
    report.add_argument("--output", default="report.html", metavar="FILE", help=output)
    report.set_defaults(run=_report)


def _compare(flags: argparse.Namespace) -> None:
    comparison = reports.compare(flags.a, flags.b)
    if flags.json:
        print(json.dumps(spell_non_finite(comparison), indent=2, allow_nan=False))
        return
    lines = [f"{k.upper()}: {comparison[k]['run']}, step {comparison[k]['step']}" for k in "ab"]
    lines += ["", format_table(COMPARISON_COLUMNS, comparison_rows(comparison)), ""]
    sizes = {result["task"]: result["examples"] for result in comparison["results"]}
    lines.append(f"Paired examples: {', '.join(f'{n} of {task}' for task, n in sizes.items())}.")
    print(printable("\n".join([*lines, *comparison_notes(comparison)])))


def _report(flags: argparse.Namespace) -> None:
    reports.write_report(flags.runs, flags.output)
    print(printable(f"The report is in {flags.output}."))
