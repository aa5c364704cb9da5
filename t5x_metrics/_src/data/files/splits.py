"""A user's files, as the splits of one task."""

import re
from collections.abc import Iterator

from t5x_metrics._src.data.files.pairs import PairReader
from t5x_metrics._src.data.files.tables import File, Table

TRAIN, VALIDATION = "train", "validation"


class FileSplits:
    """Checks that the files exist, and reads nothing yet."""

    def __init__(self, train_file: File | None, eval_file: File | None, reader: PairReader) -> None:
        files = {TRAIN: train_file, VALIDATION: eval_file}
        self.tables = {split: Table(file) for split, file in files.items() if file}
        self.reader = reader
        if not self.tables:
            raise ValueError("A file task needs `train_file`, `eval_file` or both.")
        formats = [table.format for table in self.tables.values()]
        if reader.columns and not any(format.takes_column_names for format in formats):
            raise ValueError("COLUMNS applies to TSV and CSV files, and there is none. Unset it.")

    @property
    def name(self) -> str:
        table = self.tables.get(VALIDATION) or self.tables[TRAIN]
        name = re.sub(r"[^\w.]", "_", table.stem)
        # Hooks and `keep_best` know the training metrics as the task `train`.
        return "train_file" if name == "train" else name

    def pairs(self, split: str) -> Iterator[tuple[str, str]]:
        return self.reader.read(self.tables[split])
