"""Reads what lm-eval has written below its `--output_path`, and changes nothing there.

From release 0.4.3 on, each call leaves `results_<time>.json` and `samples_<task>_<time>.jsonl` in
a folder named after the model. Earlier ones leave `results.json`, and a JSON list for each task.
"""

import collections
import functools
import json
import logging
import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from etils import epath

from t5x_metrics._src.base.json_lines import is_number, read_rows
from t5x_metrics._src.runs.layout import INFERENCE_EVAL, read_json
from t5x_metrics._src.scoring import intervals
from t5x_metrics._src.scoring.estimates import NORMAL, Coverage, Estimate, Interval, to_tags
from t5x_metrics._src.scoring.grouping import Subset, as_text
from t5x_metrics._src.scoring.lm_eval_rows import (
    Sample,
    aggregation_giving,
    of_group,
    rows_of,
    statistics_giving,
    tag_of,
    task_of,
)
from t5x_metrics._src.scoring.stored import Stored
from t5x_metrics._src.scoring.text_metric import Row

_logger = logging.getLogger(__name__)
_TIME = re.compile(r"_(\d{4}-\d\d-\d\dT[\d.:-]+)\.json\Z")
_DEEPEST = 3  # Levels of folders below the given one. People add their own above the model's.
_NO_METRICS = {"samples", "sample_len"}
_DEFAULT_AGGREGATIONS = {  # Where a metric's is not the mean, and has another name than it.
    "word_perplexity": "weighted_perplexity",
    "byte_perplexity": "weighted_perplexity",
    "mcc": "matthews_corrcoef",
}


class ImportedTask(NamedTuple):
    """A task or a group, as an evaluation of ours would have stored it."""

    rows: Iterable[Row]
    values: dict[str, float]
    declared: dict[str, Stored]
    settings: dict[str, Any]


class ResultsFile:
    """What one call of lm-eval has left."""

    def __init__(self, path: epath.Path, content: Mapping[str, Any]) -> None:
        self.path, self._content = path, content
        self.time = found[1] if (found := _TIME.search(path.name)) else ""
        self.model_name = content.get("model_name")
        # The arguments may hold a key to a service, so they are never shown.
        config = content["config"]
        self.model = as_text([self.model_name, config.get("model"), config.get("model_args")])
        self.tasks = [name for name in content["results"] if self._values(name)]

    def read(self, names: Iterable[str]) -> Iterator[tuple[str, ImportedTask]]:
        leaf = functools.cache(self._leaf)
        for name in names:
            try:
                is_group = self._of("group_subtasks", name)
                rows, declared = self._group(name, leaf) if is_group else leaf(name)
            except (AttributeError, IndexError, KeyError, TypeError) as error:
                raise ValueError(
                    f"The samples of {name} beside {self.path} are not as lm-eval 0.4 writes them "
                    f"({error!r}). Without that file, its values can be shown but not tested."
                ) from error
            values = self._logged(name, rows, declared)
            yield task_of(name), ImportedTask(rows, values, declared, self._settings(name))

    def _of(self, section: str, name: str) -> Any:
        return (self._content.get(section) or {}).get(name)

    def _values(self, name: str) -> dict[str, float]:
        """By keys such as `acc,none`. Before release 0.4 there were no filters."""
        return {
            key: float(value)
            for key, value in self._of("results", name).items()
            if is_number(value) and key not in _NO_METRICS and "_stderr" not in key
        }

    def _leaf(self, name: str) -> tuple[Sequence[Row], dict[str, Stored]]:
        rows, declared = rows_of(self._samples(name)), {}
        listed = (self._of("configs", name) or {}).get("metric_list") or []
        by_metric = {str(each.get("metric")): each for each in listed}
        for key, value in self._values(name).items():
            tag, metric = tag_of(key), key.partition(",")[0]
            own = by_metric.get(metric, {})
            named = own.get("aggregation") or _DEFAULT_AGGREGATIONS.get(metric, metric)
            is_higher = (self._of("higher_is_better", name) or {}).get(metric)
            is_higher = own.get("higher_is_better") if is_higher is None else is_higher
            better = None if is_higher is None else "higher" if is_higher else "lower"
            declared[tag] = Stored(aggregation_giving(value, tag, rows, named), better)
        return rows, declared

    def _samples(self, name: str) -> Iterator[Sample]:
        arguments = re.sub("/|=", "__", str(self._content["config"].get("model_args")))
        file = f"samples_{name}_{self.time}.jsonl" if self.time else f"{arguments}_{name}.jsonl"
        # A name in the results file must not lead out of its folder.
        path = next((each for each in self.path.parent.iterdir() if each.name == file), None)
        if path is None:
            return
        # Earlier releases do not say which filter a sample is of. They come in turn.
        metrics = collections.defaultdict(list)
        for key in self._values(name):
            metric, _, own_filter = key.partition(",")
            metrics[own_filter].append(metric)
        filters, times_seen = list(metrics), collections.Counter[int]()
        for sample in read_rows(path, is_finished=True) if self.time else _listed(path):
            own_filter = sample.get("filter") or filters[times_seen[sample["doc_id"]]]
            times_seen[sample["doc_id"]] += 1
            present = [metric for metric in metrics[own_filter] if metric in sample]
            yield sample | {"filter": own_filter, "metrics": present}

    def _leaves(self, name: str) -> list[str]:
        members = self._of("group_subtasks", name)
        found = [leaf for member in members for leaf in self._leaves(member)] if members else [name]
        return list(dict.fromkeys(found))

    def _group(
        self, name: str, leaf: Callable[[str], tuple[Sequence[Row], dict[str, Stored]]]
    ) -> tuple[Sequence[Row], dict[str, Stored]]:
        """The file does not say how a group weighs its tasks, but its value does."""
        members = self._leaves(name)
        by_size = {}
        for key, value in self._values(name).items():
            own = [(self._values(m).get(key), len(leaf(m)[0])) for m in members]
            parts = [(mean * size, size) for mean, size in own if mean is not None and size]
            total, size = map(sum, zip(*parts, strict=True)) if parts else (math.nan, 1)
            by_size[tag_of(key)] = math.isclose(total / size, value, rel_tol=1e-9)
        leaves = {task_of(member): leaf(member) for member in members}
        rows, declared = of_group(leaves, by_size)
        return list(rows) if all(own for own, _ in leaves.values()) else [], declared

    def _logged(
        self, name: str, rows: Sequence[Row], declared: Mapping[str, Stored]
    ) -> dict[str, float]:
        """Its own values, with our intervals where the rows give them, or else its errors'."""
        estimates = {}
        for key, value in self._values(name).items():
            tag, (metric_name, *own_filter) = tag_of(key), key.partition(",")
            error = self._of("results", name).get("".join([metric_name, "_stderr", *own_filter]))
            reach = NORMAL * float(error) if is_number(error) else 0
            interval = Interval(value - reach, value + reach) if reach > 0 else Interval()
            metric = declared[tag].metric(tag)
            if metric and (statistics := statistics_giving(value, metric, rows)) is not None:
                found = intervals.estimate(metric, statistics, Subset.plain(len(rows)))
                interval = found.interval or interval
            estimates[tag] = Estimate(value, interval)
        counts = [self._of("n-samples", member) for member in self._leaves(name)]
        if not all(counts):
            return to_tags(estimates)
        evaluated, available = (sum(c[key] for c in counts) for key in ("effective", "original"))
        return to_tags(estimates) | Coverage(evaluated, available).to_tags()

    def _settings(self, name: str) -> dict[str, Any]:
        shots = self._of("n-shot", name)
        settings = {
            "num_shots": self._content["config"].get("num_fewshot") if shots is None else shots,
            "version": self._of("versions", name),
            "generation_kwargs": (self._of("configs", name) or {}).get("generation_kwargs"),
        }
        return {key: value for key, value in settings.items() if value not in (None, "N/A")}


def models_in(path: epath.Path) -> list[list[ResultsFile]]:
    """The files of each model, the oldest first. `path` is one of them, or a folder above."""
    by_model = collections.defaultdict(list)
    for file in _files_below(path) if path.is_dir() else _opened([path]):
        by_model[file.model].append(file)
    models = []
    for files in by_model.values():
        files.sort(key=lambda file: file.time)
        folders = list(dict.fromkeys(file.path.parent for file in files))
        places = {(task, file.path.parent) for file in files for task in file.tasks}
        if len(places) == len({task for task, _ in places}):
            models.append(files)
        else:  # One task in two folders: their maker has kept two settings apart.
            models += [[file for file in files if file.path.parent == own] for own in folders]
    return models


def tasks_of(files: Sequence[ResultsFile]) -> Iterator[tuple[str, ImportedTask]]:
    """Of one model. Each comes from the last call that evaluated it."""
    newest = {task: file for file in files for task in file.tasks}
    for file in files:
        if replaced := [task for task in file.tasks if newest[task] is not file]:
            _logger.warning(
                "%s is passed over for %s, which a later file has too. Name it to read it alone.",
                file.path,
                replaced[0] + (f" and {len(replaced) - 1} more" if replaced[1:] else ""),
            )
        yield from file.read(task for task in file.tasks if newest[task] is file)


def _files_below(folder: epath.Path) -> list[ResultsFile]:
    """Its own, or else those further down, unless runs of ours are there too."""
    files: list[ResultsFile] = []
    folders = [folder]
    for _ in range(_DEEPEST + 1):
        below = []
        for each in folders:
            paths = sorted(path for path in each.iterdir() if not path.name.startswith("."))
            if any(path.name == INFERENCE_EVAL for path in paths):
                return []
            files += _opened(p for p in paths if p.name == "results.json" or _TIME.search(p.name))
            below += [path for path in paths if path.is_dir()]
        folders = [] if files and folders == [folder] else below
    return files


def _opened(paths: Iterable[epath.Path]) -> list[ResultsFile]:
    files = []
    for path in paths:
        content = read_json(path) if path.suffix == ".json" else None
        if content is None and _TIME.search(path.name) and path.exists():
            raise ValueError(f"{path} is cut short or damaged. Restore it, or remove it.")
        sections = content if isinstance(content, dict) else {}
        if all(isinstance(sections.get(key), dict) for key in ("results", "versions", "config")):
            files.append(ResultsFile(path, sections))
    return files


def _listed(path: epath.Path) -> list[dict[str, Any]]:
    try:
        return json.loads(path.read_bytes())
    except ValueError:
        raise ValueError(f"{path} is cut short or damaged. Restore it, or remove it.") from None
