"""What the back ends for experiment trackers share."""

import importlib
from types import ModuleType

from etils import epath

from t5x_metrics._src.base.files import write_atomically


def require_extra(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ImportError(
            f"This writer needs {name}. In a clone of t5x_metrics, run: pip install '.[{name}]'"
        ) from error


def read_run_id(path: epath.Path) -> str | None:
    """The id of the run that a restart continues, if the file holds one."""
    if not path.exists():
        return None
    return path.read_text().strip() or None


def save_run_id(path: epath.Path, run_id: str) -> None:
    write_atomically(path, run_id.encode())
