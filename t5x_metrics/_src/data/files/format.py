"""What a file format is. `tables.FORMATS` lists them."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

Record = tuple[int, Mapping[str, Any]]  # Where it starts, from 1, and its values by column.


class Layout(NamedTuple):
    """What the user says of a file, since the file cannot."""

    columns: Sequence[str] | None = None  # The names of the columns, if it has no header.
    records: str | None = None  # The path to the rows of a nested document, or a sheet's name.
    encoding: str | None = None


class Wanted(NamedTuple):
    """The fields to read. A format may give others too."""

    names: Sequence[str]  # As the templates spell them.
    and_others: bool = False
    is_quiet: bool = False  # A second pass over a file logs nothing.


@dataclasses.dataclass(frozen=True)
class Format:
    """Reads a file's records as a stream. It raises a `ValueError` rather than drop one."""

    records: Callable[[epath.Path, Layout, Wanted], Iterator[Record]]
    unit: str = "line"  # What the number of a record counts.
    takes_column_names: bool = False
    is_nested: bool = False  # Whether RECORDS applies to it.
    has_types: bool = False  # Whether it tells a number from a text of digits.
