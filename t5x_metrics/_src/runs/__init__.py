"""The one owner of a run's folder: its layout, lock, checkpoints and logs."""
