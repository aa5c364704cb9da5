"""What the back ends for experiment trackers share."""

import importlib
import uuid
from collections.abc import Callable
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


def remembered_run_id(
    path: epath.Path, create: Callable[[], str] = lambda: uuid.uuid4().hex
) -> str:
    if not path.exists():
        write_atomically(path, create().encode())
    return path.read_text().strip()
