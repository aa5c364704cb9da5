"""What `infer` does once gin has bound its arguments."""

from t5x_metrics._src.base.arguments import require_instance
from t5x_metrics._src.base.console import print_line
from t5x_metrics._src.base.interrupts import Interrupts
from t5x_metrics._src.cli.arguments import open_model, output_folder, require_path
from t5x_metrics._src.cli.data.as_trained import as_trained
from t5x_metrics._src.cli.data.config import DataConfig
from t5x_metrics._src.cli.data.opening import open_data
from t5x_metrics._src.cli.results import claim_output, open_on_all_processes, read_unless_removed
from t5x_metrics._src.evaluation.journal import Resume, Unfinished
from t5x_metrics._src.models.digest import weights_digest
from t5x_metrics._src.models.protocol import Model
from t5x_metrics._src.sharding.partitioner import Partitioner
from t5x_metrics._src.step.state_factory import StateFactory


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
    folder = output_folder("INFER_OUTPUT_DIR", output_dir)
    saved = open_on_all_processes(checkpoint)
    data = as_trained(data, saved)
    opened = open_data(data, open_model(model), checkpoint)
    predictors = opened.predictors(partitioner)
    states = StateFactory(opened.model, predictors[0].first_batch(), partitioner)
    variables = read_unless_removed(saved, opened.model)
    if variables is None:
        raise ValueError(f"The run has removed {saved.name}. Start again, to take its latest.")
    weights = weights_digest(variables, on_all_processes=True)
    state = states.create(0, variables)
    del variables
    digests = {each.name: each.digest for each in predictors}
    claim_output(folder, "infer", saved, weights, digests)
    with Unfinished(folder) as unfinished, Interrupts() as interrupts:
        resume = Resume(unfinished, weights)
        paths = [str(each.write(state, folder, interrupts.check, resume)) for each in predictors]
    print_line(f"Predictions are in {', '.join(paths)}.")
    return paths
