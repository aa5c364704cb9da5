"""The columns by which an evaluation's examples are sliced, clustered and paired."""

import array
import dataclasses
import hashlib
import json
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from t5x_metrics._src.scoring.estimates import Slice
from t5x_metrics._src.scoring.resampling import Clusters
from t5x_metrics._src.scoring.spelling import label_key, usual_spellings

_logger = logging.getLogger(__name__)
GROUPING = "grouping"  # Its key in a row of `<task>-metrics.jsonl`.
_MOST_SLICES = 1000  # Of one column. Each adds tags to every log.
IN_TRAINING = "in_training"  # True in the row of an example that the training file has too.
IN_TRAINING_COUNT = "examples_in_training"
UNSEEN = Slice(IN_TRAINING, "false")  # The other examples.


@dataclasses.dataclass(frozen=True)
class Grouping:
    """Names of columns, whose values are under `columns` in each example row.

    Attributes:
      slice_by: each metric is also given for each value of each of these.
      cluster_by: rows with the same value are resampled together.
      id_column: pairs examples between runs.
    """

    slice_by: Sequence[str] = ()
    cluster_by: str | None = None
    id_column: str | None = None

    def __post_init__(self) -> None:
        names = [self.slice_by] if isinstance(self.slice_by, str) else self.slice_by or ()
        if not isinstance(names, Sequence) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"SLICE_BY must be a list of column names, not {self.slice_by!r}.")
        object.__setattr__(self, "slice_by", tuple(dict.fromkeys(names)))
        for macro, name in [("CLUSTER_BY", self.cluster_by), ("ID_COLUMN", self.id_column)]:
            if not isinstance(name, str | None):
                raise ValueError(f"{macro} must be the name of one column, not {name!r}.")

    @property
    def columns(self) -> list[str]:
        """All that a row must have, each once."""
        names = [*self.slice_by, self.cluster_by, self.id_column]
        return [name for name in dict.fromkeys(names) if name is not None]

    def is_slice(self, tag: str) -> bool:
        return any(f"/{column}=" in tag for column in (*self.slice_by, IN_TRAINING))

    def to_fields(self) -> dict[str, Any]:
        """What is stored beside the metrics, for `compare` and `report`."""
        return {GROUPING: dataclasses.asdict(self)} if self.columns else {}

    @classmethod
    def from_fields(cls, fields: Mapping[str, Any]) -> "Grouping":
        stored = fields.get(GROUPING)
        if not isinstance(stored, dict):  # A metric may have that name.
            return cls()
        return cls(**{field.name: stored[field.name] for field in dataclasses.fields(cls)})


class Subset(NamedTuple):
    """The examples of a slice, or all of them if `slice` is `None`."""

    slice: Slice | None
    rows: np.ndarray
    clusters: Clusters

    @classmethod
    def plain(cls, size: int) -> "Subset":
        return cls(None, np.arange(size), Clusters(np.arange(size)))

    @classmethod
    def of(
        cls, part: Slice | None, rows: np.ndarray, keys: np.ndarray, cluster_by: str | None
    ) -> "Subset":
        """`keys` tell the clusters of all examples apart."""
        if part is not None and part.column == cluster_by:
            # A slice that is one cluster speaks of that cluster alone, whose examples are drawn.
            return cls(part, rows, Clusters(rows))
        return cls(part, rows, Clusters(keys[rows]))

    def tag(self, metric: str) -> str:
        return metric if self.slice is None else self.slice.tag(metric)


class Groups:
    """Each example's slices and cluster, at 8 bytes each.

    Attributes:
      in_training: the numbers of the examples that the training file has too.
    """

    def __init__(self, grouping: Grouping) -> None:
        self._cluster_by = grouping.cluster_by
        self._cluster_keys = array.array("q")
        self._numbers: dict[str, dict[str, int]] = {name: {} for name in grouping.slice_by}
        self._slices = {name: array.array("q") for name in grouping.slice_by}
        self._size = 0
        self.in_training = array.array("q")

    def add(self, row: Mapping[str, Any]) -> None:
        if row.get(IN_TRAINING):
            self.in_training.append(self._size)
        self._size += 1
        if self._cluster_by is not None:
            cluster = label_key(self._text(row, "CLUSTER_BY", self._cluster_by))
            self._cluster_keys.append(fingerprint(cluster))
        for column, numbers in self._numbers.items():
            text = self._text(row, "SLICE_BY", column)
            self._slices[column].append(numbers.setdefault(text, len(numbers)))

    def subsets(self) -> Iterator[Subset]:
        """All examples, those that were not trained on if some were, and each column's slices."""
        everything = np.arange(self._size)
        keys = everything if self._cluster_by is None else np.array(self._cluster_keys)
        yield Subset(None, everything, Clusters(keys))
        # A column of that name keeps its own slices.
        if 0 < len(self.in_training) < self._size and IN_TRAINING not in self._numbers:
            yield Subset.of(UNSEEN, np.delete(everything, self.in_training), keys, None)
        for column, spellings in self._numbers.items():
            spelt = np.array(self._slices[column])
            usual = usual_spellings(dict(zip(spellings, np.bincount(spelt).tolist(), strict=True)))
            numbers = {value: number for number, value in enumerate(dict.fromkeys(usual.values()))}
            slices = np.array([numbers[value] for value in usual.values()])[spelt]
            sizes = np.bincount(slices)
            in_order, ends = np.argsort(slices, kind="stable"), sizes.cumsum()
            for value in _values_to_show(column, list(numbers), sizes):
                number = numbers[value]
                rows = in_order[ends[number] - sizes[number] : ends[number]]
                yield Subset.of(Slice(column, value), rows, keys, self._cluster_by)

    def _text(self, row: Mapping[str, Any], macro: str, column: str) -> str:
        columns = row.get("columns", {})
        if column not in columns:
            raise ValueError(
                f"{macro} names the column {column!r}, which example {self._size} lacks. "
                f"It has: {', '.join(map(repr, columns)) or 'none'}."
            )
        return as_text(columns[column])


def as_text(value: Any) -> str:
    """A text as it is, and a number, a list or a dict as JSON."""
    if isinstance(value, str):
        return value
    return json.dumps(value, ensure_ascii=False, sort_keys=True)


def as_label(value: Any) -> str:
    """The same for all spellings of a column's value, such as the ids 7 and 7.0."""
    return label_key(as_text(value))


def fingerprint(text: str) -> int:
    """Stands for a text in 64 bits, so that none is kept."""
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def _values_to_show(column: str, values: list[str], sizes: np.ndarray) -> list[str]:
    if len(values) > _MOST_SLICES:
        _logger.warning(
            "SLICE_BY: %r has %d values, and only the %d commonest get a slice.",
            column,
            len(values),
            _MOST_SLICES,
        )
        values = [values[number] for number in np.argsort(-sizes, kind="stable")[:_MOST_SLICES]]
    alike: dict[str, str] = {}
    for value in values:
        if (other := alike.setdefault(value.casefold().rstrip("."), value)) != value:
            _logger.warning("SLICE_BY: %r has a slice for both %r and %r.", column, other, value)
            break
    if all(value.isdecimal() for value in values):
        return sorted(values, key=lambda digits: (len(digits), digits))
    return sorted(values)
