"""Gives each whole number and boolean in a file's answers the spelling that its targets use."""

import collections
import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from t5x_metrics._src.data.files.fields import Template, Templates, find, is_blank
from t5x_metrics._src.data.files.format import Wanted
from t5x_metrics._src.data.files.tables import Table
from t5x_metrics._src.scoring.spelling import composed, plain_value, usual_spellings


class TargetSpellings:
    """The targets take a pass of their own, but only once a cell may need it.

    Args:
      wanted: the columns that the templates name, by which the header is found.
      labels: the values of LABELS, which are then all the targets.
      prediction: if the file holds predictions. Otherwise the targets are for a model.
    """

    def __init__(
        self,
        table: Table,
        wanted: Sequence[str],
        target: Templates,
        labels: Sequence[str],
        prediction: Template | None,
    ) -> None:
        self._table, self._wanted = table, wanted
        self._target, self._labels, self._prediction = target, labels, prediction

    def of_target(self, text: str, record: Mapping[str, Any]) -> str:
        value = plain_value(text)
        is_plain_number = value == text and not text.isalpha()
        if value and not (is_plain_number or self._labels):
            return self._unless_quoted(text, self._usual.get(text, text), record, self._target)
        return composed(text) if self._prediction else text  # A model's tokens stay as they are.

    def of_prediction(self, text: str, target: str, record: Mapping[str, Any]) -> str:
        value = plain_value(text.strip())
        if value is None or text == target or self._prediction is None:
            return composed(text)
        usual = self._usual.get(text.strip()) or self._by_value.get(value, text)
        return self._unless_quoted(text, usual, record, self._prediction)

    def _unless_quoted(
        self, text: str, usual: str, record: Mapping[str, Any], template: Template | Templates
    ) -> str:
        """JSON and Parquet tell the text "1.0", as a model wrote it, from the number."""
        if usual == text or not self._table.format.has_types or usual.isalpha():
            return usual
        values = [find(record, name) for name in template.columns]
        items = [item for v in values for item in (v if isinstance(v, list) else [v])]
        return text if any(type(item) is str for item in items) else usual

    @functools.cached_property
    def _usual(self) -> dict[str, str]:
        counts: collections.Counter[str] = collections.Counter()
        for text in self._labels or self._targets():
            if plain_value(text):
                counts[text] += 1
            elif text and not self._prediction:  # A model may have to copy `2.0` from its input.
                return {}
        return usual_spellings(counts)

    @functools.cached_property
    def _by_value(self) -> dict[str | None, str]:
        return {plain_value(text): text for text in sorted(self._usual.values(), reverse=True)}

    def _targets(self) -> Iterator[str]:
        with contextlib.suppress(ValueError):  # The main pass meets it too, and names its row.
            for _, record in self._table.rows(Wanted(self._wanted, is_quiet=True)):
                if not is_blank(record):
                    filled = self._target.fill_each(record)
                    yield from map(str.strip, [filled] if isinstance(filled, str) else filled)
