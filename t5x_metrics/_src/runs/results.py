"""The folder of `eval` and `infer`, which holds the results of one model under one setting."""

import dataclasses
import json
import logging
from collections.abc import Mapping
from typing import Any

from etils import epath

from t5x_metrics._src.base.files import write_atomically
from t5x_metrics._src.runs.aside import Aside
from t5x_metrics._src.runs.config import CONFIG
from t5x_metrics._src.runs.layout import INFERENCE_EVAL, TRAINING_EVAL, predictions_file
from t5x_metrics._src.runs.stamp import FORMAT_VERSION, check_format

_logger = logging.getLogger(__name__)
_RECORD, _INFER_CONFIG = "results.json", "config-infer.gin"


@dataclasses.dataclass(frozen=True)
class Subject:
    """What results are of.

    Attributes:
      origin: the model's name, or its run's folder. A run's steps belong together.
      settings: the bindings that decide what the model computes.
      weights: by step, a digest of them.
      data: by command and task, as in `eval/dev`, a digest of the examples.
    """

    origin: str
    settings: Mapping[str, str]
    weights: Mapping[str, str]
    data: Mapping[str, str]

    def difference_from(self, earlier: "Subject") -> str | None:
        """Names what keeps the two from sharing a folder. Other steps and other tasks do not."""
        if self.origin != earlier.origin:
            return f"of {earlier.origin}"
        if steps := _disagreements(self.weights, earlier.weights):
            return f"of other weights at step {steps[0]}"
        if keys := _disagreements(self.settings, earlier.settings):
            return f"with {keys[0]} = {earlier.settings[keys[0]]}"
        if keys := sorted(self.settings.keys() ^ earlier.settings.keys()):
            return f"with another setting of {keys[0]}"
        if tasks := _disagreements(self.data, earlier.data):
            return f"on other examples of {tasks[0].partition('/')[2]}"
        return None


def claim_for(folder: epath.Path, subject: Subject, command: str, config: str) -> None:
    """Moves the results of anything else aside, and records what the folder now holds."""
    earlier = _read_record(folder)
    results = _results_in(folder)
    difference = (
        "that do not say what they are of" if earlier is None else subject.difference_from(earlier)
    )
    if earlier is not None and difference is None:
        weights, data = {**earlier.weights, **subject.weights}, {**earlier.data, **subject.data}
        subject = dataclasses.replace(subject, weights=weights, data=data)
    elif results:
        aside = Aside(folder)
        for path in [*results, *(folder / name for name in (CONFIG, _INFER_CONFIG, _RECORD))]:
            aside.move(path)
        _logger.warning("%s held results %s. They are now in %s.", folder, difference, aside.folder)
    record = {"format_version": FORMAT_VERSION, **dataclasses.asdict(subject)}
    write_atomically(folder / _RECORD, json.dumps(record, indent=2).encode())
    _write_config(folder, subject, command, config.encode())


def _write_config(folder: epath.Path, subject: Subject, command: str, config: bytes) -> None:
    """A report shows config.gin beside the evaluation, so that keeps the name if both are here."""
    commands = {task.partition("/")[0] for task in subject.data}
    if commands != {"eval", "infer"}:
        write_atomically(folder / CONFIG, config)
    elif command == "infer":
        write_atomically(folder / _INFER_CONFIG, config)
    else:
        if not (folder / _INFER_CONFIG).exists() and (folder / CONFIG).exists():
            (folder / CONFIG).replace(folder / _INFER_CONFIG)
        write_atomically(folder / CONFIG, config)


def _read_record(folder: epath.Path) -> Subject | None:
    """Release 0.1 wrote none."""
    try:
        record: dict[str, Any] = json.loads((folder / _RECORD).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    check_format(record, folder)
    return Subject(**{field.name: record[field.name] for field in dataclasses.fields(Subject)})


def _results_in(folder: epath.Path) -> list[epath.Path]:
    suffix = predictions_file(folder, "").name
    paths = folder.iterdir() if folder.is_dir() else []
    return [
        p for p in paths if p.name in (INFERENCE_EVAL, TRAINING_EVAL) or p.name.endswith(suffix)
    ]


def _disagreements(a: Mapping[str, str], b: Mapping[str, str]) -> list[str]:
    return [key for key in a if key in b and a[key] != b[key]]
