"""Turns a table's rows into pairs of input and target texts."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from t5x_metrics._src.data.files.format import Columns
from t5x_metrics._src.data.files.tables import Place, Table
from t5x_metrics._src.data.files.templates import Template

_logger = logging.getLogger(__name__)


class Pair(NamedTuple):
    input: str
    target: str
    place: Place


class Finding:
    """Counts the rows that have some flaw, and remembers the first."""

    def __init__(self) -> None:
        self.count = 0
        self._first: Place | None = None

    def add(self, place: Place) -> None:
        self.count += 1
        self._first = self._first or place

    def warn(self, table: Table, flaw: str) -> None:
        if self._first is not None:
            where = table.name_of(self._first)
            _logger.warning("%s: the first of %d row(s) %s", where, self.count, flaw)


class PairReader:
    """Checks its settings at once, and each row as it is read."""

    def __init__(
        self,
        input_template: str,
        target_template: str | None,
        labels: Mapping[Any, str] | None = None,
        columns: Sequence[str] | None = None,
    ) -> None:
        self._input = Template("INPUT_TEMPLATE", input_template)
        has_targets = target_template is not None
        self._target = Template("TARGET_TEMPLATE", target_template) if has_targets else None
        if labels is not None and not isinstance(labels, Mapping):
            raise ValueError(f"LABELS must be a dict like {{'0': 'negative'}}, not {labels!r}.")
        are_names = isinstance(columns, list | tuple) and {*map(type, columns)} == {str}
        if columns is not None and not are_names:
            raise ValueError(f"COLUMNS must be a list like ['text', 'label'], not {columns!r}.")
        self._labels = _by_spelling(labels or {})
        self.columns = columns
        wanted = self._input.columns + (self._target.columns if self._target else [])
        self.wanted = list(dict.fromkeys(wanted))
        self.settings = repr((input_template, target_template, self._labels, columns))
        self.label_words = [str(word) for word in (labels or {}).values()]

    def read(self, table: Table) -> Iterator[Pair]:
        count = 0
        empty_inputs = {name: Finding() for name in self._input.columns}
        empty_targets = Finding()
        for place, row in table.rows(Columns(self.wanted, self.columns)):
            try:
                pair = Pair(self._input.fill(row), self._target_of(row), place)
                (pair.input + pair.target).encode()
            except UnicodeEncodeError as error:  # JSON can spell half of an emoji.
                half = error.object[error.start]
                raise table.fault(place, f"{half!r} is half of a character. Remove it.") from None
            except ValueError as error:
                raise table.fault(place, error) from None
            count += 1
            for name, finding in empty_inputs.items():
                if not row[name].strip():
                    finding.add(place)
            if self._target and not pair.target:
                empty_targets.add(place)
            yield pair
        if not count:
            raise ValueError(f"{table} has no examples.")
        _logger.info("Read %d rows from %s.", count, table)
        for name, finding in empty_inputs.items():
            finding.warn(table, f"whose input column {name!r} is empty.")
        empty_targets.warn(table, "that have an empty target.")

    def _target_of(self, row: Mapping[str, str]) -> str:
        if self._target is None:
            return ""
        target = self._target.fill(row).strip()
        if self._labels and target not in self._labels:
            raise ValueError(
                f"the target {target[:80]!r} is not among the LABELS {list(self._labels)}."
            )
        return self._labels.get(target, target)


def _by_spelling(labels: Mapping[Any, str]) -> dict[str, str]:
    """A boolean is `true` in JSON, `True` from pandas and `TRUE` from a spreadsheet."""
    spelt = {str(label): str(word) for label, word in labels.items()}
    for label, word in labels.items():
        if isinstance(label, bool):
            spelt.setdefault(str(label).lower(), str(word))
            spelt.setdefault(str(label).upper(), str(word))
    return spelt
