"""What `score` does once gin has bound its arguments."""

import hashlib
import itertools
import pathlib
import tempfile
from collections.abc import Iterator
from typing import cast

from etils import epath

from t5x_metrics._src.base.arguments import require_instance
from t5x_metrics._src.base.console import progress
from t5x_metrics._src.base.json_lines import read_rows
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.cli.arguments import require_path
from t5x_metrics._src.cli.data.config import DataConfig, max_examples, reader_for, scorer_for
from t5x_metrics._src.cli.data.tasks import check_files, settings_by_task
from t5x_metrics._src.cli.results import task_settings
from t5x_metrics._src.data.files.pairs import PairReader, text_fields
from t5x_metrics._src.data.files.tables import File, Table
from t5x_metrics._src.evaluation.rows import Row, copy_rows, write_metrics, write_rows
from t5x_metrics._src.interop.gin.files import config_text
from t5x_metrics._src.loop.reporter import Reporter, print_samples
from t5x_metrics._src.metrics.trees import Summary
from t5x_metrics._src.runs.door import open_results
from t5x_metrics._src.runs.layout import INFERENCE_EVAL, SEQIO_METRICS, examples_file
from t5x_metrics._src.runs.logs import RunLogs, Writers, drop_steps
from t5x_metrics._src.runs.results import Subject, files_at, writing
from t5x_metrics._src.scoring.extraction import Extractor
from t5x_metrics._src.scoring.scorer import Scorer

_STEP = 0  # That of any model that no run of ours has trained.
_ORIGIN = "predictions in files"


def run_scoring(
    output_dir: str, data: DataConfig, *, writers: Writers | None = None
) -> dict[str, Summary]:
    """The `score` command: the metrics of predictions that a file holds. It loads no model.

    It writes the folder that `run_evaluation` would, and returns the values by collection.

    >>> with tempfile.TemporaryDirectory() as folder:
    ...     file = pathlib.Path(folder, "dev.csv")
    ...     _ = file.write_text("label,guess\\n" + "yes,yes\\nno,yes\\n" * 20)
    ...     templates = {"target_template": "{label}", "prediction_template": "{guess}"}
    ...     data = DataConfig(eval_file=file, input_template="", **templates)
    ...     run_scoring(f"{folder}/out", data, writers=[])["inference_eval/dev"]["accuracy"]
    Scalar(value=50.0)
    """
    require_instance("data", data, DataConfig)
    require_path("EVAL_OUTPUT_DIR", output_dir)
    folder = to_path(output_dir)
    with (
        open_results(folder, "`output_dir` (EVAL_OUTPUT_DIR)"),
        tempfile.TemporaryDirectory() as scratch,
    ):
        tasks = {name: _Task(own) for name, own in settings_by_task(data).items()}
        if not tasks:
            raise ValueError("`score` needs EVAL_FILE or EVAL_TASKS.")
        check_files(data, tasks)

        # The folder is left as it is until every file has been scored.
        staged = {name: pathlib.Path(scratch, f"{name}.jsonl") for name in tasks}
        summaries = {name: task.score(to_path(staged[name])) for name, task in tasks.items()}
        digests = {f"eval/{name}": _digest(path) for name, path in staged.items()}
        subject = Subject(_ORIGIN, {}, {}, digests, task_settings("eval", data, tasks))
        with writing(folder, subject, config_text(), lambda: files_at(folder, tasks, [_STEP])):
            for name, path in staged.items():
                copy_rows(to_path(path), examples_file(folder, name, _STEP))
            return _log(folder, summaries, tasks, writers)


class _Task:
    """Checks its settings and that its file is there, and reads no row yet."""

    def __init__(self, data: DataConfig) -> None:
        if data.prediction_template is None or data.target_template is None:
            raise ValueError("`score` needs PREDICTION_TEMPLATE and TARGET_TEMPLATE.")
        self.reader = reader_for(data)
        self.table = self.reader.open(cast(File, data.eval_file))
        self.scorer = _scorer(data, self.reader)
        self._extractor = Extractor(data.extract)
        self._limit = max_examples(data)

    def score(self, rows_file: epath.Path) -> Summary:
        """Writes the example rows there."""
        rows = _rows(self.reader, self.table)
        write_rows(rows_file, map(self._extractor, itertools.islice(rows, self._limit)))
        available = sum(1 for _ in itertools.chain(read_rows(rows_file), rows))
        self.scorer.check_rows(read_rows(rows_file))
        return self.scorer.score(read_rows(rows_file), available=available)


def _scorer(data: DataConfig, reader: PairReader) -> Scorer:
    scorer = scorer_for(data, reader)
    if not scorer.needs:
        raise ValueError("METRICS is empty. Name some, such as ['accuracy'].")
    if scorer.needs != {"prediction"}:
        names = [name for name, metric in scorer.named.items() if metric.needs != "prediction"]
        which = f"`{names[0]}`" if names else "A function"
        raise ValueError(
            f"{which} in METRICS needs a model, and `score` has only texts. Remove it, or use "
            "`eval`."
        )
    return scorer


def _rows(reader: PairReader, table: Table) -> Iterator[Row]:
    with progress(f"reading {table.paths[0].name}", None) as update:
        for count, pair in enumerate(reader.read(table, keep_columns=True), 1):
            yield text_fields(pair)
            update(count)


def _digest(path: pathlib.Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _log(
    folder: epath.Path,
    summaries: dict[str, Summary],
    tasks: dict[str, _Task],
    writers: Writers | None,
) -> dict[str, Summary]:
    results = {}
    with RunLogs(folder, writers) as logs:
        reporter = Reporter(logs)
        for name, summary in summaries.items():
            collection, grouping = f"{INFERENCE_EVAL}/{name}", tasks[name].scorer.grouping
            results[collection] = summary
            write_metrics(folder / f"{collection}{SEQIO_METRICS}", _STEP, summary, grouping)
            drop_steps(folder / collection, [_STEP])
            logs.write(collection, _STEP, summary)
            reporter.remember(collection, _STEP, summary)
    if writers is None or writers:
        reporter.print_results()
        print_samples(folder, list(summaries), _STEP)
    return results
