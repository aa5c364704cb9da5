"""Turns a table's rows into pairs of input and target texts."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from t5x_metrics._src.data.files.format import Columns
from t5x_metrics._src.data.files.tables import Table
from t5x_metrics._src.data.files.templates import Template

_logger = logging.getLogger(__name__)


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
        self._labels = {str(label): str(word) for label, word in (labels or {}).items()}
        self.columns = columns
        self.settings = repr((input_template, target_template, self._labels, columns))
        self.label_words = list(self._labels.values())

    def read(self, table: Table) -> Iterator[tuple[str, str]]:
        wanted = self._input.columns + (self._target.columns if self._target else [])
        count = empty = first_empty = 0
        for number, row in table.rows(Columns(list(dict.fromkeys(wanted)), self.columns)):
            try:
                pair = self._input.fill(row), self._target_of(row)
                "".join(pair).encode()
            except UnicodeEncodeError as error:  # JSON can spell half of an emoji.
                half = error.object[error.start]
                raise table.fault(number, f"{half!r} is half of a character. Remove it.") from None
            except ValueError as error:
                raise table.fault(number, error) from None
            count += 1
            if self._target and not pair[1]:
                empty += 1
                first_empty = first_empty or number
            yield pair
        if not count:
            raise ValueError(f"{table} has no examples.")
        _logger.info("Read %d rows from %s.", count, table)
        if empty:
            cause = f"the first of {empty} row(s) that have an empty target."
            _logger.warning("%s", table.fault(first_empty, cause))

    def _target_of(self, row: Mapping[str, str]) -> str:
        if self._target is None:
            return ""
        target = self._target.fill(row).strip()
        if self._labels and target not in self._labels:
            raise ValueError(
                f"the target {target[:80]!r} is not among the LABELS {list(self._labels)}."
            )
        return self._labels.get(target, target)
