"""A user's files, as the splits of one task."""

import re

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
        for table in self.tables.values():
            table.warn_if_shards_are_paired(reader.wanted)

    @property
    def name(self) -> str:
        table = self.tables.get(VALIDATION) or self.tables[TRAIN]
        name = re.sub(r"[^\w.]", "_", table.stem)
        if not name.strip("."):  # As a folder, `..` would be another one.
            name = "_" * max(1, len(name))
        # Hooks and `keep_best` know the training metrics as the task `train`.
        return "train_file" if name == "train" else name
