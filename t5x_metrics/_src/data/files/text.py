"""Plain text. A blank line is a record here, since only its place ties a line to its partner."""

import itertools
from collections.abc import Iterator

from etils import epath

from t5x_metrics._src.data.files.format import Format, Layout, Record, Wanted, fault
from t5x_metrics._src.data.files.lines import read_lines


def aligned_records(inputs: epath.Path, targets: epath.Path, layout: Layout) -> Iterator[Record]:
    """Pairs each line of one file with the same line of the other."""
    lines = itertools.zip_longest(
        *(read_lines(path, layout.encoding) for path in (inputs, targets))
    )
    for number, (input_line, target_line) in enumerate(lines, 1):
        if input_line is None or target_line is None:
            shorter, longer = (inputs, targets) if input_line is None else (targets, inputs)
            count = number + sum(1 for _ in lines)
            raise fault(
                longer,
                number,
                f"this file has {count} lines, but {shorter} has {number - 1}. "
                "Line-aligned files need the same number, blank lines included.",
            )
        yield number, {"inputs": input_line[1], "targets": target_line[1]}


def _records(path: epath.Path, layout: Layout, wanted: Wanted) -> Iterator[Record]:
    return ((number, {"inputs": text}) for number, text in read_lines(path, layout.encoding))


TEXT = Format(_records)
