"""An evaluation that is replaced keeps its plots aside, as it does its numbers."""

import jax.numpy as jnp
from etils import epath

import t5x_metrics as tm
from t5x_metrics._src.runs.logs import RunLogs, drop_steps
from t5x_metrics._src.runs.results import files_at, keeping


def test_another_matrix_of_the_same_accuracy_is_kept(tmp_path):
    folder, collection = epath.Path(tmp_path), "training_eval/dev"

    def evaluate(step, labels):
        matrix = tm.ConfusionMatrix.with_classes(2).from_model_output(
            predictions=jnp.array(labels), labels=jnp.array(labels)
        )
        with keeping(folder, files_at(folder, ["dev"], [step])), RunLogs(folder, None) as logs:
            drop_steps(folder / collection, [step])
            logs.write(collection, step, {"pets": matrix.compute_value()})

    for step in (1, 2, 1):
        evaluate(step, [0, 1, 1])
    assert not list(tmp_path.glob("aside/*"))
    earlier = (tmp_path / collection / "plots.jsonl").read_text()
    evaluate(1, [0, 0, 1])
    (kept,) = tmp_path.glob(f"aside/*/{collection}/plots.jsonl")
    assert kept.read_text() == earlier != (tmp_path / collection / "plots.jsonl").read_text()
