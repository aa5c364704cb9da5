"""The columns by which an evaluation's examples are sliced, clustered and paired."""

import dataclasses
from collections.abc import Sequence
from typing import Any

GROUPING = "grouping"  # Its key in a row of `<task>-metrics.jsonl`.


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

    def to_fields(self) -> dict[str, Any]:
        """What is stored beside the metrics, for `compare` and `report`."""
        return {GROUPING: dataclasses.asdict(self)} if self.columns else {}
