"""The user's cache folder, for what only saves time."""

import os
import pathlib

import platformdirs


def cache_folder(name: str) -> pathlib.Path | None:
    """Returns a folder that exists, or `None` in a home that cannot be written to."""
    folder = platformdirs.user_cache_path("t5x_metrics") / name
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # It may hold a user's texts.
    except OSError:
        return None
    return folder if os.access(folder, os.W_OK) else None
