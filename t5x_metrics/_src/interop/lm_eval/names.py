"""From a benchmark's name to lm-eval's tasks, without reading its 14,000 files each time."""

import contextlib
import difflib
import hashlib
import json
import logging
import os
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import lm_eval.tasks
from lm_eval.tasks.manager import Entry, Kind, TaskManager

from t5x_metrics._src.base.cache import cache_folder
from t5x_metrics._src.base.files import write_atomically
from t5x_metrics._src.base.paths import to_path

_logger = logging.getLogger(__name__)
_UNSAFE = "unsafe_code"


def manager_for(names: Sequence[str], folder: Any, may_run_code: bool) -> TaskManager:
    """One that knows all of `names`. A task in the user's `folder` hides lm-eval's of its name."""
    if isinstance(folder, str | os.PathLike):
        folder = os.path.expanduser(folder)
    if folder is not None and not (isinstance(folder, str) and os.path.isdir(folder)):
        raise ValueError(f"BENCHMARK_PATH must be a folder on this machine, not {folder!r}.")
    manager = TaskManager(include_path=folder, include_defaults=False)
    index = manager.task_index
    if any(each not in index for name in names for each in _reached(name, index)):
        index.update(_built_in() | index)
    for name in names:
        if name not in index:
            raise ValueError(_unknown(name, list(index), folder))
        # Before it is loaded, since that already runs some.
        configs = (index[each].cfg or {} for each in _reached(name, index) if each in index)
        if not may_run_code and any(config.get(_UNSAFE) for config in configs):
            raise runs_code(name)
    return manager


def runs_code(name: str) -> ValueError:
    return ValueError(
        f"The benchmark {name!r} runs the code that the model writes, with your rights. To allow "
        "that, such as in a container, set BENCHMARKS_RUN_CODE=True."
    )


def _reached(member: Any, index: Mapping[str, Entry], above: Sequence[str] = ()) -> Iterator[str]:
    """Its name, and those below it. A group lists names, or dicts that have one."""
    if isinstance(member, list):
        yield from (name for each in member for name in _reached(each, index, above))
    elif isinstance(member, Mapping):
        yield from _reached([member.get("group"), member.get("task")], index, above)
    elif isinstance(member, str) and member not in above:
        yield member
        if entry := index.get(member):
            below = sorted(entry.tags) if entry.kind is Kind.TAG else (entry.cfg or {}).get("task")
            yield from _reached(below, index, [*above, member])


def _unknown(name: str, known: Sequence[str], folder: str | None) -> str:
    nearest = difflib.get_close_matches(name, known)
    advice = f"Did you mean {' or '.join(map(repr, nearest))}?" if nearest else ""
    if "," in name:
        advice = f"For several, give a list: {name.split(',')}."
    own = f", nor does a valid .yaml file in {folder}" if folder else ""
    return (
        f"BENCHMARKS names {name!r}, and lm-eval has no such task or group{own}. "
        f"{advice or 'The command lm-eval ls tasks lists them.'}"
    )


def _built_in() -> dict[str, Entry]:
    """lm-eval's own index, which is kept for as long as none of its files changes."""
    cache = cache_folder("benchmarks")
    path = cache and cache / f"{_digest_of_files()}.json"
    if path:
        with contextlib.suppress(OSError, ValueError):
            return {
                name: Entry(name, Kind[kind], file and pathlib.Path(file), config, set(tags))
                for name, (kind, file, config, tags) in json.loads(path.read_bytes()).items()
            }
    _logger.info("Listing lm-eval's tasks, which only the first start does.")
    index = TaskManager().task_index
    if path:
        stored = {name: _stored(entry) for name, entry in index.items()}
        with contextlib.suppress(OSError):
            write_atomically(to_path(path), json.dumps(stored, default=str).encode())
    return index


def _stored(entry: Entry) -> tuple[Any, ...]:
    """lm-eval reads a task's file again as it loads it."""
    config = {key: x for key, x in (entry.cfg or {}).items() if key in ("task", _UNSAFE)}
    return entry.kind.name, entry.yaml_path, config, sorted(entry.tags)


def _digest_of_files() -> str:
    digest = hashlib.sha256()
    for folder, inner, names in os.walk(os.path.dirname(lm_eval.tasks.__file__)):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        for name in sorted(names):
            status = os.stat(path := os.path.join(folder, name))
            digest.update(ascii((path, status.st_size, status.st_mtime_ns)).encode())
    return digest.hexdigest()[:32]
