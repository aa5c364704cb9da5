"""What a file format is. `tables.FORMATS` lists them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

Record = tuple[int, Mapping[str, Any]]  # Where it starts, from 1, and its values by column.


class Columns(NamedTuple):
    wanted: Sequence[str]  # As the templates spell them. A reader may leave the others out.
    given: Sequence[str] | None  # The user's names for the columns of a file with no header.


@dataclasses.dataclass(frozen=True)
class Format:
    """Reads a file's records as a stream. It raises a `ValueError` rather than drop one."""

    records: Callable[[epath.Path, Columns], Iterator[Record]]
    unit: str = "line"  # What the number of a record counts.
    takes_column_names: bool = False
