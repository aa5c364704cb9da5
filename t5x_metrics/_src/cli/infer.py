"""What `infer` does once gin has bound its arguments."""

import contextlib

from t5x_metrics._src.base.arguments import require_instance
from t5x_metrics._src.base.console import print_line
from t5x_metrics._src.base.interrupts import Interrupts
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.base.processes import on_first_process
from t5x_metrics._src.cli.arguments import open_model, require_path
from t5x_metrics._src.cli.data.as_trained import as_trained
from t5x_metrics._src.cli.data.config import DataConfig
from t5x_metrics._src.cli.data.opening import open_data
from t5x_metrics._src.cli.data.tasks import settings_by_task
from t5x_metrics._src.cli.results import (
    model_settings,
    open_on_all_processes,
    read_unless_removed,
    subject_of,
)
from t5x_metrics._src.evaluation.journal import Resume, Unfinished
from t5x_metrics._src.interop.gin.files import config_text
from t5x_metrics._src.models.digest import weights_digest
from t5x_metrics._src.models.protocol import Model
from t5x_metrics._src.runs.door import check_results, on_all_processes, open_results
from t5x_metrics._src.runs.layout import predictions_file
from t5x_metrics._src.runs.results import writing
from t5x_metrics._src.sharding.partitioner import Partitioner
from t5x_metrics._src.step.state_factory import StateFactory

_FOLDER = "`output_dir` (INFER_OUTPUT_DIR)"


def run_inference(
    model: Model,
    checkpoint: str,
    output_dir: str,
    data: DataConfig,
    *,
    partitioner: Partitioner | None = None,
) -> list[str]:
    """The `infer` command: writes `<task>-predict.jsonl` for each task, and returns the paths.

    It reads the evaluation split of `data`, and ignores any targets.

    >>> import json, pathlib, tempfile
    >>> from t5x_metrics import models
    >>> name = "google-t5/t5-small"
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     _ = pathlib.Path(folder, "new.txt").write_text("translate English to German: Yes.")
    ...     data = DataConfig(eval_file=f"{folder}/new.txt", target_template=None, batch_size=1)
    ...     model = models.T5Model(models.load_config(name))
    ...     (path,) = run_inference(model, name, folder, data)  # doctest: +ELLIPSIS
    ...     json.loads(pathlib.Path(path).read_text())["prediction"]
    Predictions are in ...new-predict.jsonl.
    'Ja.'
    """
    partitioner = partitioner or Partitioner()
    require_path("CHECKPOINT_PATH", checkpoint)
    require_instance("data", data, DataConfig)
    require_path("INFER_OUTPUT_DIR", output_dir)
    folder = to_path(output_dir)
    settings = model_settings(model, partitioner)
    with contextlib.ExitStack() as stack:
        names = [predictions_file(folder, task).name for task in settings_by_task(data)]
        check_lock = stack.enter_context(on_all_processes(open_results(folder, _FOLDER, names)))
        saved = open_on_all_processes(checkpoint)
        data = as_trained(data, saved)
        opened = open_data(data, open_model(model), checkpoint)
        predictors = opened.predictors(partitioner)
        files = [predictions_file(folder, each.name) for each in predictors]
        # Only now are the tasks of a seqio mixture known.
        on_first_process(lambda: check_results(folder, _FOLDER, [file.name for file in files]))
        states = StateFactory(opened.model, predictors[0].first_batch(), partitioner)
        variables = read_unless_removed(saved, opened.model)
        if variables is None:
            raise ValueError(f"The run has removed {saved.name}. Start again, to take its latest.")
        weights = weights_digest(variables, on_all_processes=True)
        state = states.create(0, variables)
        del variables
        digests = {each.name: each.digest for each in predictors}
        subject = subject_of("infer", saved, weights, settings, data, digests)
        stack.enter_context(
            on_all_processes(writing(folder, subject, config_text(), lambda: files))
        )
        resume = Resume(stack.enter_context(Unfinished(folder)), weights)
        interrupts = stack.enter_context(Interrupts())

        def check() -> None:
            check_lock()
            interrupts.check()

        paths = [str(each.write(state, folder, check, resume)) for each in predictors]
    print_line(f"Predictions are in {', '.join(paths)}.")
    return paths
