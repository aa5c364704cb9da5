"""JSONL: one object on each line."""

import json
from collections.abc import Iterator

from etils import epath

from t5x_metrics._src.data.files.format import Columns, Format, Record
from t5x_metrics._src.data.files.lines import fault, read_lines

# Numbers stay as they were typed, as they do in the other formats.
_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)
_ADVICE = "Write one whole JSON object on each line."


def _records(path: epath.Path, columns: Columns) -> Iterator[Record]:
    for number, line in read_lines(path):
        if not line.strip():
            continue
        try:
            record = _DECODER.decode(line)
        except json.JSONDecodeError as error:
            raise fault(path, number, f"not JSON ({error.msg}). {_ADVICE}") from None
        except RecursionError:
            raise fault(path, number, f"not JSON (nested too deeply). {_ADVICE}") from None
        if not isinstance(record, dict):
            raise fault(path, number, f"not an object. {_ADVICE}")
        yield number, record


JSONL = Format(_records)
