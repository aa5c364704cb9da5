"""Fills `{column}` templates. Unlike `str.format`, it takes any column name and runs nothing."""

import re
from collections.abc import Mapping
from typing import Any

from t5x_metrics._src.data.files.fields import find
from t5x_metrics._src.data.files.values import text_of

_PARTS = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


class Template:
    """Text with column names or paths in braces. `{{` and `}}` stand for braces."""

    def __init__(self, name: str, text: Any, *, may_be_constant: bool = False) -> None:
        if not isinstance(text, str) or not (may_be_constant or any(_PARTS.findall(text))):
            raise ValueError(
                f"{name} is {text!r}, which names no column. Put one in braces, like '{{text}}'."
            )
        self._text = text
        self.columns = [part[1] for part in _PARTS.finditer(text) if part[1] is not None]
        self._is_one_column = [text] == [f"{{{column}}}" for column in self.columns]

    def texts(self, record: Mapping[str, Any]) -> dict[str, str]:
        return {name: text_of(find(record, name), name) for name in self.columns}

    def fill(self, texts: Mapping[str, str]) -> str:
        if self._is_one_column:  # Which keeps a `ClassLabel` one.
            return texts[self.columns[0]]
        return _PARTS.sub(
            lambda part: part[0][0] if part[1] is None else texts[part[1]], self._text
        )

    def spans(self, texts: Mapping[str, str]) -> tuple[tuple[int, int], ...]:
        """Where `fill` puts each column's text.

        >>> Template("INPUT_TEMPLATE", "{{{a}}} or {b}").spans({"a": "red", "b": "green"})
        ((1, 4), (9, 14))
        """
        spans, shift = [], 0
        for part in _PARTS.finditer(self._text):
            size = 1 if part[1] is None else len(texts[part[1]])
            if part[1] is not None:
                spans.append((part.start() + shift, part.start() + shift + size))
            shift += size - len(part[0])
        return tuple(spans)

    def fill_each(self, record: Mapping[str, Any]) -> str | list[str]:
        """If it names lists, it is filled once for each of their items.

        >>> Template("CHOICES", "{letter}) {word}").fill_each(
        ...     {"letter": ["A", "B"], "word": ["red", "green"]}
        ... )
        ['A) red', 'B) green']
        """
        values = {name: find(record, name) for name in self.columns}
        lists = {name: value for name, value in values.items() if isinstance(value, list)}
        if not lists:
            return self._fill_values(values)
        if len({len(items) for items in lists.values()}) > 1:
            raise ValueError(f"the lists {list(lists)} of one template differ in length.")
        return [
            self._fill_values(values | dict(zip(lists, items, strict=True)))
            for items in zip(*lists.values(), strict=True)
        ]

    def _fill_values(self, values: Mapping[str, Any]) -> str:
        return self.fill({name: text_of(value, name) for name, value in values.items()})


class Templates:
    """A template, or a list of them, that may give several texts."""

    def __init__(self, name: str, given: Any, *, may_be_constant: bool = False) -> None:
        self.is_list = isinstance(given, list | tuple) and len(given) > 0
        if self.is_list:
            self._templates = [
                Template(name, text, may_be_constant=may_be_constant) for text in given
            ]
        else:
            self._templates = [Template(name, given)]
        self.texts: list[str] = list(given) if self.is_list else [given]
        self.columns = [column for template in self._templates for column in template.columns]

    def fill_each(self, record: Mapping[str, Any]) -> str | list[str]:
        filled = [template.fill_each(record) for template in self._templates]
        if not self.is_list:
            return filled[0]
        return [text for texts in filled for text in ([texts] if isinstance(texts, str) else texts)]
