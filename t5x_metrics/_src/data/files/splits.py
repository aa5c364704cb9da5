"""A user's files, as the splits of one task."""

from t5x_metrics._src.data.files.memory import held
from t5x_metrics._src.data.files.pairs import PairReader
from t5x_metrics._src.data.files.tables import File, task_name

TRAIN, VALIDATION = "train", "validation"


class FileSplits:
    """Checks that the files exist and suit the settings, and reads no row yet."""

    def __init__(self, train_file: File | None, eval_file: File | None, reader: PairReader) -> None:
        files = {TRAIN: held(train_file), VALIDATION: held(eval_file)}
        self.tables = {split: reader.open(file) for split, file in files.items() if file}
        self.reader = reader
        if not self.tables:
            raise ValueError("A file task needs `train_file`, `eval_file` or both.")
        reader.check_tables(self.tables.values())

    @property
    def name(self) -> str:
        return task_name((self.tables.get(VALIDATION) or self.tables[TRAIN]).stem)
