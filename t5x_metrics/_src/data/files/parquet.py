"""Parquet, a page at a time."""

import itertools
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
from etils import epath

from t5x_metrics._src.data.files.format import Columns, Format, Record
from t5x_metrics._src.data.files.templates import find_column


def _records(path: epath.Path, columns: Columns) -> Iterator[Record]:
    import pyarrow.parquet

    numbers = itertools.count(1)
    try:
        with path.open("rb") as stream:
            # Without a buffer it reads a row group at a time, which may be the whole file.
            file = pyarrow.parquet.ParquetFile(stream, buffer_size=2**20, pre_buffer=False)
            names = list({find_column(name, file.schema_arrow.names) for name in columns.wanted})
            for batch in file.iter_batches(256, columns=names, use_threads=False):
                for values in zip(*(_values(batch[name]) for name in names), strict=True):
                    yield next(numbers), dict(zip(names, values, strict=True))
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{path} cannot be read as Parquet ({error}). Write it again.") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def _values(column: pa.Array) -> Iterable[Any]:
    # As a Python float, a float32 3.8 would read 3.799999952316284.
    is_float = pa.types.is_floating(column.type)
    return column.to_numpy(zero_copy_only=False) if is_float else column.to_pylist()


PARQUET = Format(_records, unit="row")
