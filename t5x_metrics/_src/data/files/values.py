"""A field's value, as the text of a template or as JSON in an example's row."""

import decimal
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np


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
    return value is None or (isinstance(value, float | np.floating) and math.isnan(value))


def is_blank(record: Mapping[str, Any]) -> bool:
    for value in record.values():
        if value.strip() if isinstance(value, str) else not is_gap(value):
            return False
    return True


def text_of(value: Any, name: str) -> str:
    if isinstance(value, str):
        return value
    if is_gap(value) or isinstance(value, list | dict):
        spelt = "NaN" if isinstance(value, float | np.floating) else shown(value)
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
    if isinstance(value, dict):
        return {str(name): to_json(field) for name, field in value.items()}
    if isinstance(value, list):
        return [to_json(item) for item in value]
    if isinstance(value, Number | decimal.Decimal | float | np.floating):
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
