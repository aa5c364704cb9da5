"""The names that callers have yet to import from their new home."""

from t5x_metrics._src.runs.checkpoints import (
    DamagedCheckpoint,
    checksum_of,
    checksum_of_file,
    read_header,
)

__all__ = ["DamagedCheckpoint", "checksum_of", "checksum_of_file", "read_header"]
