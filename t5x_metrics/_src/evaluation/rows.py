"""Writes example rows and their metrics, in the files and fields of seqio's `JSONLogger`."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import clu.values
import numpy as np
from etils import epath

from t5x_metrics._src.base.files import write_atomically
from t5x_metrics._src.base.json_lines import keep_rows, spell_non_finite
from t5x_metrics._src.base.watchdog import note_progress
from t5x_metrics._src.data.encoders import Encoder
from t5x_metrics._src.data.vocabulary import Vocabulary
from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.models.stopping import cut_at_stop

Row = dict[str, Any]


def write_rows(path: epath.Path, rows: Iterable[Row]) -> None:
    _write_lines(path, map(line_of, rows))


def copy_rows(source: epath.Path, path: epath.Path) -> None:
    with source.open("rb") as lines:
        _write_lines(path, lines)


def _write_lines(path: epath.Path, lines: Iterable[bytes]) -> None:
    """The file gets its name when it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    with partial.open("wb") as file:
        for line in lines:
            file.write(line)
            note_progress()
    partial.replace(path)


def write_metrics(path: epath.Path, step: int, summary: Summary, fields: Row) -> None:
    """A step that is evaluated again keeps one line. `fields` are the scorer's."""
    storable = clu.values.Scalar | clu.values.Text | clu.values.Summary
    values = {tag: value.value for tag, value in summary.items() if isinstance(value, storable)}
    others = keep_rows(path, lambda logged: logged != step)
    if summary:
        row = {"step": step, **values, **fields}
        write_atomically(path, b"".join([*others, line_of(row)]))


def decode_prediction(
    decoder: Vocabulary | Encoder, tokens: np.ndarray, stop: Sequence[str]
) -> Any:
    """A model may return several decodes an example, which give a list."""
    if tokens.ndim > 1:
        return [decode_prediction(decoder, part, stop) for part in tokens]
    return cut_at_stop(decoder.decode(tokens.tolist()), stop)


def line_of(row: Row) -> bytes:
    return json.dumps(spell_non_finite(_plain(row)), allow_nan=False).encode() + b"\n"


def _plain(value: Any) -> Any:
    if type(value) is str:  # Most values are, and the test for a `Mapping` is slow.
        return value
    if isinstance(value, Mapping):
        return {key: _plain(part) for key, part in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(part) for part in value]
    return value.tolist() if isinstance(value, np.ndarray | np.generic) else value
