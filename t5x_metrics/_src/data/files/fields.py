"""A record's fields: found by name or path, and written as text into templates."""

import collections
import decimal
import functools
import itertools
import json
import math
import re
import unicodedata
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

_INDEX = re.compile(r"\[(-?\d*)\]\.?")
_FLOAT = float, np.floating
_MOST_SHOWN = 40
_LONGEST_NAME = 200
PART_OF_A_HEADER = (
    "this may be a header or a row, since it has some of the names in COLUMNS. If it is a header, "
    "unset COLUMNS and use its names. If it is a row, add a header above it."
)
_PARTS = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")


class Template:
    """Text with column names or paths in braces. `{{` and `}}` stand for braces."""

    def __init__(self, name: str, text: Any, *, may_be_constant: bool = False) -> None:
        if not isinstance(text, str) or not (may_be_constant or any(_PARTS.findall(text))):
            raise ValueError(
                f"{name} is {text!r}, which names no column. Put one in braces, like '{{text}}'."
            )
        self.columns: list[str] = []
        self._between = [""]  # The text before, between and after the columns.
        end = 0
        for part in _PARTS.finditer(text):
            self._between[-1] += text[end : part.start()]
            end = part.end()
            if part[1] is None:
                self._between[-1] += part[0][0]
            else:
                self.columns.append(part[1])
                self._between.append("")
        self._between[-1] += text[end:]
        self._is_one_column = self._between == ["", ""]

    def texts(self, record: Mapping[str, Any]) -> dict[str, str]:
        return {name: text_of(find(record, name), name) for name in self.columns}

    def fill(self, texts: Mapping[str, str]) -> str:
        if self._is_one_column:  # Which keeps a `ClassLabel` one.
            return texts[self.columns[0]]
        filled = self._between[0]
        for index, name in enumerate(self.columns, 1):
            filled += texts[name] + self._between[index]
        return filled

    def spans(self, texts: Mapping[str, str]) -> tuple[tuple[int, int], ...]:
        """Where `fill` puts each column's text.

        >>> Template("INPUT_TEMPLATE", "{{{a}}} or {b}").spans({"a": "red", "b": "green"})
        ((1, 4), (9, 14))
        """
        spans, end = [], 0
        for index, name in enumerate(self.columns):
            start = end + len(self._between[index])
            end = start + len(texts[name])
            spans.append((start, end))
        return tuple(spans)

    def fill_each(self, record: Mapping[str, Any], *, gaps: bool = False) -> str | list[str]:
        """If it names lists, it is filled once for each of their items. `gaps` are empty texts.

        >>> Template("CHOICES", "{letter}) {word}").fill_each(
        ...     {"letter": ["A", "B"], "word": ["red", "green"]}
        ... )
        ['A) red', 'B) green']
        """
        if self._is_one_column and isinstance(text := record.get(self.columns[0]), str):
            return text
        values = {name: find(record, name) for name in self.columns}
        lists = {name: value for name, value in values.items() if isinstance(value, list)}
        if not lists:
            return self._fill_values(values, gaps)
        if len({len(items) for items in lists.values()}) > 1:
            raise ValueError(f"the lists {list(lists)} of one template differ in length.")
        return [
            self._fill_values(values | dict(zip(lists, items, strict=True)), gaps)
            for items in zip(*lists.values(), strict=True)
        ]

    def _fill_values(self, values: Mapping[str, Any], gaps: bool) -> str:
        texts = {k: "" if gaps and is_gap(x) else text_of(x, k) for k, x in values.items()}
        return self.fill(texts)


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

    def fill_each(self, record: Mapping[str, Any], *, gaps: bool = False) -> str | list[str]:
        if not self.is_list:
            return self._templates[0].fill_each(record, gaps=gaps)
        filled = [template.fill_each(record, gaps=gaps) for template in self._templates]
        return [text for texts in filled for text in ([texts] if isinstance(texts, str) else texts)]


class Number(str):
    """A number in a JSON file, as it was typed."""


class ClassLabel(str):
    """The name of a class in a Hugging Face data set, which stores its number."""

    number: int
    names: Sequence[str]

    def __new__(cls, number: int, names: Sequence[str]) -> "ClassLabel":
        label = super().__new__(cls, names[number])
        label.number, label.names = number, names
        return label


def is_gap(value: Any) -> bool:
    """Null, or the NaN that pandas has for it."""
    return value is None or (isinstance(value, _FLOAT) and math.isnan(value))


def is_blank(record: Mapping[str, Any]) -> bool:
    for value in record.values():
        if value.strip() if isinstance(value, str) else not is_gap(value):
            return False
    return True


def text_of(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if is_gap(value) or isinstance(value, list | dict):
        spelt = "NaN" if isinstance(value, _FLOAT) else shown(value)
        raise ValueError(f"{name!r} is {spelt}; it must be text or a number.{_advice(value, name)}")
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, decimal.Decimal):
        return format(value, "f")
    return json.dumps(value) if isinstance(value, bool) else str(value)


def _advice(value: Any, name: str) -> str:
    if isinstance(value, list):
        return " Add [0] for its first item. If it is a whole column, write an object for each row."
    if not isinstance(value, dict):
        return ""
    if "0" in value:
        return " If pandas wrote the file, give it orient='records'."
    return f" Name one of its fields: {[f'{name}.{field}' for field in value][:20]}."


def to_json(value: Any) -> Any:
    """A number that JSON would spell otherwise, such as the id 1.10, stays text."""
    if type(value) is str:
        return value
    if isinstance(value, dict):
        return {str(name): to_json(field) for name, field in value.items()}
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, (Number, decimal.Decimal, *_FLOAT)):
        return _number_or_text(str(value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value if value is None or isinstance(value, int) else str(value)


def _number_or_text(text: str) -> int | float | str | None:
    if text == "nan":
        return None
    try:
        number = int(text) if text.lstrip("-").isdigit() else float(text)
    except ValueError:  # Python refuses an integer of thousands of digits.
        return text
    return number if repr(number) == text and abs(number) != math.inf else text


def shown(value: Any) -> str:
    return json.dumps(to_json(value))[:60]


class _NoSuchField(LookupError):
    """Its argument, if it has one, says how the path fails."""


def find(record: Mapping[str, Any], path: str) -> Any:
    """A path with `[]` in it gives one flat list.

    >>> record = {"answers": [{"text": "Paris"}, {"text": "paris"}]}
    >>> find(record, "answers[0].text"), find(record, "answers[].text")
    ('Paris', ['Paris', 'paris'])
    """
    if path in record:
        return record[path]
    try:
        return _follow(record, path)
    except _NoSuchField as error:
        fields = _paths_in(record)
        advice = "".join(f" {reason}" for reason in error.args)
        below = [field for field in fields if f"].{bare(path)}" in field.casefold()]
        if below:
            rows = below[0].rpartition(".")[0]
            advice += f" If each of {rows!r} is a row, RECORDS must end in that."
        raise _missing(path, fields, advice) from None


def _follow(value: Any, path: str) -> Any:
    if not path:
        return value
    if index := _INDEX.match(path):
        rest = path[index.end() :]
        if not isinstance(value, list):
            raise _NoSuchField(f"{shown(value)} is no list.")
        if not index[1]:
            found = [_follow(item, rest) for item in value]
            return list(itertools.chain.from_iterable(found)) if "[]" in rest else found
        if not -len(value) <= int(index[1]) < len(value):
            raise _NoSuchField(f"The list has {len(value)} item(s).")
        return _follow(value[int(index[1])], rest)
    step = first_step(path, value) if isinstance(value, Mapping) else None
    if step is None:
        raise _NoSuchField
    column, rest = step
    return _follow(value[column], rest)


def first_step(path: str, columns: Collection[str]) -> tuple[str, str] | None:
    """The column that `path` starts with, and the rest of it. The longest name wins."""
    if path in columns:
        return path, ""
    head = path.partition("[")[0]
    ends = [len(head), *(end for end in reversed(range(len(head))) if head[end] == ".")]
    if head != path and "[]" not in path:
        ends.insert(0, len(path))
    for end in ends:
        if (column := _one_match(path[:end], columns)) is not None:
            return column, path[end:].removeprefix(".")
    return None


def _one_match(name: str, columns: Collection[str]) -> str | None:
    found = matches(name, columns)
    if len(found) > 1:
        raise ValueError(f"two columns are named {name!r}: {found}. Rename one.")
    return found[0] if found else None


def matches(name: str, columns: Collection[str]) -> list[str]:
    """The columns that `name` may mean. Case, spaces and punctuation count only to break a tie."""
    exact = [column for column in columns if column == name]
    return exact or [column for column in columns if bare(column) == bare(name)]


@functools.lru_cache(maxsize=1024)  # Each line of a JSONL file names its columns again.
def bare(column: str) -> str:
    column = unicodedata.normalize("NFKC", column).casefold()
    return re.sub(r"[\W_]", "", column) or column


def find_column(name: str, columns: Collection[str], advice: str = "") -> str:
    """Among the names in a header, where no field has fields of its own."""
    found = _one_match(name, columns)
    if found is None:
        raise _missing(name, list(columns), advice)
    return found


def is_header(fields: list[str], bare_names: list[str]) -> bool:
    """In any order, letter case and punctuation."""
    if len(fields) < 2 or len(fields[0]) > _LONGEST_NAME:
        return False
    if bare(min(fields, key=len)) not in bare_names:  # Often a label, which `bare` has cached.
        return False
    return sorted(map(bare, fields)) == bare_names


def _missing(name: str, fields: list[str], advice: str) -> ValueError:
    listed = [field[:80] for field in fields[:_MOST_SHOWN]]
    return ValueError(
        f"the settings name the column {name!r}, but there are {listed}. Name these in "
        f"INPUT_TEMPLATE, TARGET_TEMPLATE and any other macro that names columns.{advice}"
    )


def _paths_in(value: Any) -> list[str]:
    def leaves(value: Any, path: str) -> Iterator[str]:
        if isinstance(value, Mapping) and value:
            for name, field in value.items():
                yield from leaves(field, f"{path}.{name}" if path else name)
        elif isinstance(value, list):
            yield from leaves(value[0] if value else None, f"{path}[]")
        else:
            yield path

    return list(itertools.islice(leaves(value, ""), _MOST_SHOWN))


def rows_at(document: Any, path: str) -> Iterator[Mapping[str, Any]]:
    """The objects that RECORDS leads to, each with the fields of those around it.

    >>> document = {"title": "Paris", "qas": [{"id": 1}, {"id": 2}]}
    >>> [dict(row) for row in rows_at(document, "qas[]")]
    [{'title': 'Paris', 'id': 1}, {'title': 'Paris', 'id': 2}]
    """

    def descend(value: Any, rest: str, outer: dict[str, Any]) -> Iterator[Mapping[str, Any]]:
        if rest.startswith("[]") or (not rest and isinstance(value, list)):
            if not isinstance(value, list | dict):
                raise ValueError(f"RECORDS is {path!r}, but {shown(value)} is no list.")
            for item in value.values() if isinstance(value, dict) else value:
                yield from descend(item, rest.removeprefix("[]").removeprefix("."), outer)
        elif not rest:
            if not isinstance(value, dict):
                raise ValueError(f"a row must be an object with fields, not {shown(value)}.")
            yield _with_outer(value, outer)
        elif isinstance(value, dict) and (step := first_step(rest, value)):
            column, below = step
            beside = {name: field for name, field in value.items() if name != column}
            yield from descend(value[column], below, outer | beside)
        else:
            raise ValueError(
                f"RECORDS is {path!r}, but there is no {rest!r} among {_paths_in(value)}. "
                "Write [] after each list, as in 'data[].paragraphs[].qas[]'."
            )

    return descend(document, path, {})


def _with_outer(row: dict[str, Any], outer: dict[str, Any]) -> Mapping[str, Any]:
    plain = {name: value for name, value in outer.items() if not isinstance(value, list | dict)}
    return collections.ChainMap(plain | row, outer) if outer else row


def own_fields(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """Without the lists and objects around a row, which may hold the rest of the document."""
    return record.maps[0] if type(record) is collections.ChainMap else record
