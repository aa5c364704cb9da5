"""W&B offline, and MLflow in a local store."""

import itertools
import json
import math
import sys

import numpy as np
import PIL.Image
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import t5x_metrics as tm
from t5x_metrics._src.writers.trackers import MlflowNames
from tests import processes, toy
from tests.summaries.test_writers import write_everything

pytestmark = pytest.mark.slow


def test_wandb_reads_back_from_one_offline_run(tmp_path):
    write_everything(tm.WandbWriter(tmp_path, mode="offline"))
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert (tmp_path / "wandb_run_id").read_text() in file.name
    records = list(wandb_records(file))
    history = {}
    for record in records:
        row = {
            i.key or ".".join(i.nested_key): json.loads(i.value_json) for i in record.history.item
        }
        history.setdefault(row.get("step"), {}).update(row)
    assert history[1]["loss"] == 2.5
    assert math.isnan(history[2]["loss"])
    assert (history[2]["note"], history[2]["sizes.values"]) == ("<b>é</b>", [2, 1, 1])
    assert history[2]["picture.count"] == 1
    assert {i.key: i.value_json for r in records for i in r.config.update}["lr"] == "0.5"


def test_wandb_gets_neither_the_command_line_nor_what_is_printed(tmp_path):
    program = (
        "import sys, t5x_metrics as tm; writer = tm.WandbWriter('.', mode='offline');"
        "writer.write_scalars(1, {'loss': 2}); print(sys.argv[1]); writer.close()"
    )
    (tmp_path / "job.py").write_text(program)
    arguments = [sys.executable, "job.py", "--gin.API_KEY=swordfish"]
    assert "swordfish" in processes.run(arguments, cwd=tmp_path)
    (run,) = tmp_path.glob("wandb/offline-run-*")
    uploaded = [*run.glob("*.wandb"), *run.glob("files/*.*")]
    content = b"".join(path.read_bytes() for path in uploaded)
    assert b"loss" in content
    assert b"swordfish" not in content


def test_wandb_keeps_a_metric_that_is_named_step(tmp_path):
    writer = tm.WandbWriter(tmp_path, mode="offline")
    writer.write_scalars(1, {"step": 7})
    writer.close()
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    items = [item for record in wandb_records(file) for item in record.history.item]
    row = {item.key or ".".join(item.nested_key): item.value_json for item in items}
    assert (row["step"], row["metric/step"]) == ("1", "7")


def wandb_records(file):
    """W&B's log is in LevelDB's format: after 7 bytes, records with a 7-byte header each."""
    from wandb.proto import wandb_internal_pb2

    content, start = file.read_bytes(), 7
    assert len(content) < 32768  # One block, so no record is split.
    while start < len(content):
        end = start + 7 + int.from_bytes(content[start + 4 : start + 6], "little")
        yield wandb_internal_pb2.Record.FromString(content[start + 7 : end])
        start = end


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    import mlflow

    return mlflow.MlflowClient(f"sqlite:///{tmp_path_factory.mktemp('store')}/mlflow.db")


@pytest.fixture
def new_writer(client, tmp_path):
    """Each call is a restart of one run."""
    client.create_experiment(tmp_path.name, artifact_location=str(tmp_path / "artifacts"))
    return lambda: tm.MlflowWriter(
        tmp_path, experiment=tmp_path.name, tracking_uri=client.tracking_uri
    )


def current_run(client, folder):
    return client.get_run((folder / "mlflow_run_id").read_text())


def series_by_tag(client, run):
    def series(name):
        return sorted((m.step, m.value) for m in client.get_metric_history(run.info.run_id, name))

    return {run.data.tags.get(f"tag_of/{name}", name): series(name) for name in run.data.metrics}


def test_mlflow_reads_back_and_a_restart_continues_the_run(client, new_writer, tmp_path):
    write_everything(new_writer())
    restarted = new_writer()
    restarted.write_hparams({"lr": 0.25})
    restarted.write_scalars(3, {"loss": 1.0})
    restarted.close()

    (run,) = client.search_runs([client.get_experiment_by_name(tmp_path.name).experiment_id])
    history = series_by_tag(client, run)["loss"]
    np.testing.assert_array_equal(history, [(1, 2.5), (2, np.nan), (3, 1)])
    assert (run.data.params["lr"], run.data.tags["lr"]) == ("0.5", "0.25")
    assert (run.data.metrics["loss _epoch 1_"], run.info.status) == (3, "FINISHED")
    assert next(tmp_path.rglob("note/2.txt")).read_text() == "<b>é</b>"
    assert PIL.Image.open(next(tmp_path.rglob("picture/2-0.png"))).size == (6, 4)


def test_each_tag_is_its_own_series_across_restarts(client, new_writer, tmp_path):
    odd = ["f1/.", "f1/<", "f1/>", "f1/..", "f1//", "/f1", "..f1", "f1/ดี", "f1/ดู"]
    long = ["x" * 250, "x" * 251, "x" * 252]
    launches = [["a_", "b<", *odd, *long], ["a<", "b_", "b>", "f1/_", *odd[::-1]], ["b_", "b<"]]
    expected = {}
    for step, tags in enumerate(launches):
        writer = new_writer()
        writer.write_scalars(step, {tag: value for value, tag in enumerate(tags)})
        writer.write_hparams({"p<": 1, "p>": 2})
        writer.close()
        for value, tag in enumerate(tags):
            expected.setdefault(tag, []).append((step, value))
    run = current_run(client, tmp_path)
    assert series_by_tag(client, run) == expected
    assert sorted(run.data.params.values()) == ["1", "2"]


@settings(max_examples=200)
@given(st.lists(st.text("a_./<:\n é", max_size=5), unique=True))
def test_mlflow_takes_every_name(tags):
    from mlflow.utils import validation

    names = MlflowNames({}).propose(tags)
    assert len(set(names.values())) == len(tags)
    for name in names.values():
        validation._validate_metric_name(name)


def test_a_run_of_the_first_release_keeps_its_series(client, new_writer, tmp_path):
    old = client.create_run(client.get_experiment_by_name(tmp_path.name).experiment_id).info.run_id
    client.log_metric(old, "loss _all_", 2, step=1)
    (tmp_path / "mlflow_run_id").write_text(old)
    new_writer().write_scalars(2, {"loss (all)": 1})
    assert series_by_tag(client, client.get_run(old)) == {"loss (all)": [(1, 2), (2, 1)]}


@pytest.mark.parametrize("loss", ["run", "live run", "experiment", "store", "id"])
def test_a_new_run_replaces_a_lost_one(client, new_writer, tmp_path, loss, caplog):
    writer = new_writer()
    writer.write_hparams({"lr": 0.5})
    writer.write_scalars(1, {"loss": 2})
    old = current_run(client, tmp_path).info
    if loss == "experiment":
        client.delete_experiment(old.experiment_id)
    elif loss in ("run", "live run"):
        client.delete_run(old.run_id)
    else:
        (tmp_path / "mlflow_run_id").write_text("0" * 32 if loss == "store" else "")
    if loss != "live run":
        writer.close()
        writer = new_writer()
        writer.write_hparams({"lr": 0.5})
    writer.write_scalars(2, {"loss": 1})
    writer.close()

    run = current_run(client, tmp_path)
    assert run.info.run_id != old.run_id
    assert (run.info.status, run.data.params) == ("FINISHED", {"lr": "0.5"})
    assert series_by_tag(client, run) == {"loss": [(2, 1)]}
    assert loss == "id" or "no longer has the run" in caplog.text


def train_until_step_3(writers, error):
    def batches():
        yield from itertools.repeat(toy.batch_of(1), 2)
        raise error

    with pytest.raises(type(error)):
        tm.train(toy.sgd(toy.Scale()), batches(), 5, stats_period=1, writers=writers)


def test_a_run_that_raises_is_marked_failed(client, new_writer, tmp_path):
    wandb = tm.WandbWriter(tmp_path, mode="offline")
    train_until_step_3([new_writer(), tm.MultiWriter([wandb])], OSError("No data."))
    assert current_run(client, tmp_path).info.status == "FAILED"
    (file,) = tmp_path.glob("wandb/offline-run-*/*.wandb")
    assert [r.exit.exit_code for r in wandb_records(file) if r.HasField("exit")] == [1]


def test_mlflow_tells_an_interrupt_a_divergence_and_a_success_apart(client, new_writer, tmp_path):
    class Interrupting(tm.BaseAction):
        def run(self, train_state, metrics_by_task):
            raise KeyboardInterrupt

    def train(value, hook):
        batches, hooks = itertools.repeat(toy.batch_of(value)), {tm.ActionMode.TRAIN: [hook]}
        options = {"stats_period": 1, "writers": [writer], "actions": hooks}
        tm.train(toy.sgd(toy.Scale()), batches, 4, **options)

    writer = new_writer()
    with pytest.raises(KeyboardInterrupt):
        train(1, Interrupting())
    assert current_run(client, tmp_path).info.status == "KILLED"
    for value, status in ((math.nan, "FAILED"), (1, "FINISHED")):
        train(value, tm.TerminateOnNanAction("train"))
        assert current_run(client, tmp_path).info.status == status
