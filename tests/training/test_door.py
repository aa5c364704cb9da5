"""Every job takes only a folder that is ours, one at a time, and loses nothing that is in it."""

import errno
import functools
import itertools
import json
import logging
import os
import shutil
import sys
import threading
import time

import jax.numpy as jnp
import pytest

import t5x_metrics as tm
from t5x_metrics import cli, models
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.runs import door
from t5x_metrics._src.runs.checkpoints import write_progress
from t5x_metrics._src.runs.config import CONFIG_HEADER
from tests import bucket as emulator
from tests import logs, processes, tiny_text, toy
from tests.toy import Scale, batch_of, sgd

ONES = itertools.repeat(batch_of(1))
DEV = cli.DataConfig(eval_batches={"dev": [batch_of(1, 3)]})


class Scaled(Scale):
    def __init__(self, factor=1.0, api_key="sk-secret"):
        super().__init__()
        self.factor, self.api_key = factor, api_key

    def loss_fn(self, params, batch, dropout_rng):
        return self.factor * (params["w"] * batch["x"]).sum(), {}


class Unread:
    """Data that no refused job may touch."""

    def __iter__(self):
        pytest.fail("The job has begun its work.")


def train(folder, steps, batches=ONES, model=None, **options):
    options = {"writers": [tm.JsonlWriter], "stats_period": 1, "checkpoint_period": 1, **options}
    return tm.train(sgd(model or Scale(), 0.5), batches, steps, model_dir=folder, **options)


def evaluate(checkpoint, folder, model=None, data=DEV):
    options = {"partitioner": toy.mesh(), "writers": [tm.JsonlWriter]}
    return cli.run_evaluation(model or Scaled(), str(checkpoint), str(folder), data, **options)


def score(folder, file, **settings):
    data = cli.DataConfig(eval_file=file, input_template="", prediction_template="{p}", **settings)
    return cli.run_scoring(str(folder), data, writers=[])


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder


def texts(folder, names):
    return {name: (folder / name).read_text() for name in names}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Its weight is 1 - step / 2, and it has the steps 1 and 2."""
    folder = tmp_path_factory.mktemp("trained")
    train(folder, 2)
    return folder


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "run")


@pytest.fixture
def answers(tmp_path):
    return write(tmp_path, {"dev.csv": "targets,p\nyes,yes\nno,A: no\n"}) / "dev.csv"


def run_training(folder):
    data = cli.DataConfig(train_file=f"{folder}/no such file.csv")
    cli.run_training(Scale(), str(folder), data, train_fn=tm.train)


def run_inference(folder):
    data = cli.DataConfig(eval_file={"dev": "no such file.csv"}, target_template=None)
    cli.run_inference(Scale(), "./no/such/model", str(folder), data)


JOBS = {
    "train": lambda folder: train(folder, 1, Unread()),
    "run_training": run_training,
    "eval": lambda folder: evaluate("./no/such/model", folder),
    "infer": run_inference,
    "score": lambda folder: score(folder, {"dev": "no such file.csv"}),
}
WEIGHTS = {"checkpoints/5000/weights.bin": "weights"}


@pytest.mark.parametrize(
    ("job", "files"),
    [
        ("train", {"run.json": '{"name": "bold-sun-7"}', **WEIGHTS}),
        ("train", {"run.json": '{"format_version": 1, "tool": "other"}', **WEIGHTS}),
        ("train", {"run.json": "name: bold-sun-7"}),
        ("train", {"run.json": ""}),
        ("train", {"checkpoints/5000/progress.json": '{"step": 5000}', **WEIGHTS}),
        ("train", {"model/generation_config.json": "{}"}),
        ("train", {"arguments.txt": "--lr 1"}),
        ("run_training", {"config.gin": "A = 1"}),
        ("run_training", {"train/shard-000001.jsonl": "{}"}),
        ("eval", {"results.json": '{"accuracy": 0.9}'}),
        ("eval", {"results.json": "[1, 2]"}),
        ("eval", {"results.json": "accuracy 0.9"}),
        ("eval", {"results.json": "{}", "config.gin": f"{CONFIG_HEADER}[]\n"}),
        ("eval", {"inference_eval/dev-metrics.jsonl": '{"step": 0}\n'}),
        ("eval", {"unfinished/dev-000000.jsonl": "a draft"}),
        ("infer", {"dev-predict.jsonl": "{}"}),
        ("infer", {"config-infer.gin": "A = 1"}),
        ("score", {"results.json": '{"format_version": 1}'}),
    ],
)
def test_anothers_files_are_refused_before_any_work(tmp_path, job, files):
    before = logs.contents(write(tmp_path, files))
    with pytest.raises(ValueError, match="from something other than"):
        JOBS[job](tmp_path)
    assert logs.contents(tmp_path) == before


@pytest.mark.slow
def test_a_users_other_files_are_no_obstacle_and_stay(tmp_path, answers, caplog):
    theirs = {".DS_Store": "", "slurm-1.out": "log", "data/a.csv": "a", "x-predict.jsonl": "{}"}
    run = write(tmp_path / "run", theirs | {"results.json": "[]"})
    out = write(tmp_path / "out", theirs | {"run.json": "{}"})
    train(run, 2, keep_checkpoints=2)
    inside = {"checkpoints/1/notes.txt": "good", "train/shard-000009.jsonl": "{}", **WEIGHTS}
    inside["train/my-metrics.jsonl"] = '{"step": 9}\n'
    write(run, inside)
    train(run, 4, keep_checkpoints=2)
    train(run, 4, keep_checkpoints=2)
    evaluate(run, out)
    assert sorted(path.parent.name for path in run.rglob("state")) == ["3", "4"]
    assert [path.name for path in (run / "checkpoints/1").iterdir()] == ["notes.txt"]
    assert caplog.messages == []
    score(out, answers)  # It moves the evaluation aside.
    assert texts(run, theirs | inside) == theirs | inside
    assert texts(out, theirs) == theirs


def test_no_job_writes_among_a_runs_logs(run):
    with pytest.raises(ValueError, match="belongs to the run in"):
        evaluate(run, run / "inference_eval/test")


@pytest.mark.parametrize("job", JOBS)
def test_a_second_job_is_refused(tmp_path, job):
    with door.locked(to_path(tmp_path)), pytest.raises(RuntimeError, match="Another command is"):
        JOBS[job](tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_jobs_hold_their_folder_while_they_work_and_a_live_run_is_evaluated(run, answers, tmp_path):
    out, refused = tmp_path / "out", []

    def refuse(job, folder, message):
        with pytest.raises(RuntimeError, match=message):
            JOBS[job](folder)
        refused.append(job)

    def batches():
        refuse("score", out, "Another command is writing")
        return [batch_of(1)]

    def accuracy_beside_a_second_job(targets, predictions):
        refuse("eval", out, "Another command is writing")
        return {"right": 1.0}

    class Meanwhile(tm.BaseAction):
        def run(self, train_state, metrics_by_task):
            refuse("train", run, "Another run is training")
            evaluate(run, out, data=cli.DataConfig(eval_batches={"dev": batches}))
            return False

    train(run, 3, actions={"TRAIN": [Meanwhile()]})
    assert [row["step"] for row in logs.rows(out, "training_eval/dev")] == [2]
    score(out, answers, metrics=[accuracy_beside_a_second_job])
    assert set(refused) == {"train", "score", "eval"}


def test_a_job_that_is_refused_later_leaves_no_folder(tmp_path):
    with pytest.raises(ValueError, match="no/such/model"):
        evaluate("./no/such/model", tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.fixture
def without_flock(monkeypatch):
    def flock(*arguments):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)
    monkeypatch.setattr(door, "RENEWAL_SECONDS", 0.01)


def test_of_jobs_that_start_together_without_flock_one_gets_the_folder(tmp_path, without_flock):
    start, end, holders = threading.Barrier(4), threading.Barrier(4, timeout=60), []

    def job():
        start.wait()
        try:
            with door.locked(to_path(tmp_path)):
                holders.append(1)
                end.wait()
        except door.Busy:
            end.wait()

    threads = [threading.Thread(target=job) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert holders == [1]
    assert not list(tmp_path.glob(".lease-*"))


@pytest.mark.filterwarnings("ignore:.*compilation cache")
def test_a_job_whose_lease_was_taken_stops_and_saves_nothing(run, without_flock):
    class LosesIt(tm.BaseAction):
        def run(self, train_state, metrics_by_task):
            while "Lease" in [thread.name for thread in threading.enumerate()]:
                for lease in run.glob(".lease-*"):
                    lease.unlink()
                time.sleep(0.01)
            return False

    with pytest.raises(RuntimeError, match="has taken over"):
        train(run, 4, actions={"TRAIN": [LosesIt()]})
    assert logs.saved_steps(run) == [1, 2]


IN_A_BUCKET = f"""
import pytest
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.runs import door

folder = to_path("{emulator.URL}/run")
door.RENEWAL_SECONDS, door.EXPIRY_SECONDS = 0.1, 0.2
with door.locked(folder):  # The lease that is there is a killed job's.
    door.EXPIRY_SECONDS = 600
    with pytest.raises(door.Busy), door.locked(folder):
        pass
"""


@pytest.mark.slow
def test_a_bucket_is_locked_and_a_killed_jobs_lease_expires():
    with emulator.emulated() as bucket:
        bucket.put("run/.lease-0", b"")
        processes.run([sys.executable, "-c", IN_A_BUCKET], env=bucket.settings)
    assert not bucket.objects[emulator.NAME]


def test_an_only_checkpoint_without_its_progress_is_kept_and_named(run):
    shutil.rmtree(run / "checkpoints/1")
    (run / "checkpoints/2/progress.json").unlink()
    before = logs.contents(run)
    with pytest.raises(ValueError, match=r"checkpoints/2/progress\.json is missing"):
        train(run, 3)
    assert logs.contents(run) == before


def test_a_reader_does_not_pass_over_a_checkpoint_that_has_lost_its_progress(run):
    (run / "checkpoints/2/progress.json").unlink()
    for name in (run, f"{run}@best"):
        with pytest.raises(ValueError, match=r"2/progress\.json is missing.*steps \[1\]"):
            models.load_variables(name)
    assert models.load_variables(f"{run}@1")["params"]["w"] == 0.5
    write(run, {"checkpoints/2/unfinished": ""})  # As a live run has it.
    assert models.load_variables(run)["params"]["w"] == 0.5


def test_an_event_file_that_cannot_be_read_is_kept(run):
    write(run, {"train/events.out.tfevents.1": "no records"})
    train(run, 2)
    assert (run / "train/events.out.events.1.damaged").read_text() == "no records"


def test_epochs_do_not_go_on_in_other_shards(run):
    checkpoint = to_path(run / "checkpoints/2")
    fields = json.loads((checkpoint / "progress.json").read_text()) | {"data_shards": 2}
    del fields["own_checksum"]
    write_progress(checkpoint, fields, {}, fields["checksums"])
    with pytest.raises(ValueError, match="would skip some examples"):
        train(run, None, [batch_of(1)] * 4, epochs=1)


def test_checkpoints_that_cannot_be_read_never_expire(run, caplog):
    train(run, 4, keep_checkpoints=None)
    for step in (1, 4):
        (run / f"checkpoints/{step}/progress.json").unlink()
    (run / "checkpoints/2/progress.json").write_text("{")
    write(run, {"checkpoints/9/unfinished": "", "checkpoints/9/state/half": ""})
    train(run, 5, keep_checkpoints=1)
    kept = {os.fspath(path.parent.relative_to(run)) for path in run.rglob("state")}
    aside = {"aside/1/checkpoints/4", "aside/2/checkpoints/2"}
    assert kept == {"checkpoints/1", "checkpoints/5", *aside}
    for step in (1, 2, 4):
        assert f"checkpoints/{step}/progress.json is " in caplog.text


def test_a_linked_checkpoint_is_not_removed_from_its_own_run(run, tmp_path):
    (tmp_path / "branch/checkpoints").mkdir(parents=True)
    (tmp_path / "branch/checkpoints/2").symlink_to(run / "checkpoints/2")
    before = logs.contents(run)
    assert train(tmp_path / "branch", 3, keep_checkpoints=1).train_state.params["w"] == -0.5
    assert logs.contents(run) == before


@pytest.mark.parametrize(
    ("later", "kept"),
    [
        ({}, [2, 5]),
        ({"keep_best": ("train", "score"), "keep_best_mode": "min"}, [2, 4, 5]),
        ({"keep_best": ("train", "loss"), "keep_best_mode": "max"}, [2, 4, 5]),
    ],
)
@pytest.mark.slow
def test_the_best_stays_when_a_resume_ranks_otherwise(tmp_path, later, kept):
    def scores(w, batch, rng):  # `w` falls by a half at each step.
        return {
            "score": tm.LastValue(value=jnp.array([10, 90, 50, 5, 70])[(2 - 2 * w).astype(int)])
        }

    start = functools.partial(train, tmp_path, model=Scale(scores), keep_checkpoints=1)
    start(3, keep_best=("train", "score"), keep_best_mode="max")
    start(5, **later)
    assert logs.saved_steps(tmp_path) == kept


@pytest.mark.slow
def test_a_resume_that_leaves_keep_checkpoints_out_removes_none_that_were_kept(run):
    train(run, 4, keep_checkpoints=None)
    for steps in (5, 6):
        train(run, steps)
    assert logs.saved_steps(run) == [1, 2, 3, 4, 5, 6]
    train(run, 7, keep_checkpoints=3)
    assert logs.saved_steps(run) == [5, 6, 7]


@pytest.mark.slow
def test_the_best_on_other_batches_is_not_ranked_with_the_new(tmp_path, caplog):
    options = {"eval_period": 1, "keep_best": ("dev", "loss"), "keep_checkpoints": 1}
    train(tmp_path, 1, eval_batches={"dev": [batch_of(1, 2)]}, **options)
    train(tmp_path, 2, eval_batches={"dev": [batch_of(2), batch_of(1)]}, **options)
    assert "examples of 'dev'" not in caplog.text
    train(tmp_path, 3, eval_batches={"dev": [batch_of(9)]}, **options)
    assert logs.saved_steps(tmp_path) == [2, 3]


@pytest.mark.slow
def test_a_resume_from_other_weights_is_refused_and_one_from_moved_weights_is_not(run, tmp_path):
    tuned, moved = tmp_path / "tuned", tmp_path / "moved"
    train(tuned, 1, initial_variables=f"{run}@1")
    before = logs.contents(tuned)
    for other in (f"{run}@2", "./no/such/model", {"params": {"w": jnp.ones(())}}):
        with pytest.raises(ValueError, match=f"started from {run}@1"):
            train(tuned, 2, Unread(), initial_variables=other)
    assert logs.contents(tuned) == before
    with pytest.raises(ValueError, match="started from no checkpoint"):
        train(run, 3, Unread(), initial_variables=tuned)
    run.rename(moved)
    for steps, same in enumerate([f"{moved}@1", tuned], 2):
        train(tuned, steps, initial_variables=same)
    assert models.load_variables(tuned)["params"]["w"] == 0.5 - 3 / 2


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run-0.1-finetune", "run-0.2-lora"])
def test_a_stored_run_refuses_another_initial_checkpoint(command, tmp_path, name):
    run = shutil.copytree(processes.ROOT / "tests/fixtures" / name, tmp_path / "run")
    before = logs.contents(run)
    tiny_text.write_checkpoint(other := tmp_path / "other")
    flags = [f"--gin.MODEL_DIR={run}", f"--gin.INITIAL_CHECKPOINT_PATH={other}"]
    printed = command("train", f"--gin_file={run}/config.gin", *flags, status=1)
    assert "started from tests/fixtures/" in printed
    assert logs.contents(run) == before


def test_a_resume_with_another_vocabulary_is_refused(run):
    (run / "model").mkdir()
    tiny_text.write_tokenizer_json(run / "model")
    model = Scale()
    model.output_vocabulary = tiny_text.vocabulary()
    with pytest.raises(ValueError, match="trained with another vocabulary"):
        train(run, 3, Unread(), model)


def test_a_run_that_starts_over_does_not_inherit_the_old_models_files(run):
    write(run, {"model/generation_config.json": "{}"})
    shutil.rmtree(run / "checkpoints")
    train(run, 1)
    assert not (run / "model").exists()
    assert (run / "aside/1/model/generation_config.json").exists()


@pytest.mark.slow
def test_results_from_python_record_their_settings_and_are_set_aside(trained, tmp_path, caplog):
    first = f"{trained}@1"
    for _ in range(2):
        evaluate(first, tmp_path)
    evaluate(trained, tmp_path)
    assert not caplog.text
    assert not (tmp_path / "aside").exists()
    evaluate(first, tmp_path, Scaled(3.0))
    assert "held results with FACTOR = 1.0" in caplog.text
    for folder, factor in {tmp_path / "aside/1": 1.0, tmp_path: 3.0}.items():
        record = (folder / "results.json").read_text()
        assert json.loads(record)["settings"]["factor"] == factor
        assert json.loads(record)["tasks"]["eval/dev"]["batch_size"] == 32
        assert "sk-secret" not in record
    losses = [
        logs.rows(f, "training_eval/dev")[0]["loss"] for f in (tmp_path / "aside/1", tmp_path)
    ]
    assert losses[1] == 3 * losses[0] != 0


def test_results_that_change_with_no_setting_are_kept_too(trained, tmp_path, caplog):
    class Rewritten(Scaled):
        def loss_fn(self, params, batch, dropout_rng):
            return (params["w"] * batch["x"] ** 2).sum(), {}

    caplog.set_level(logging.INFO, "t5x_metrics")
    evaluate(f"{trained}@1", tmp_path)
    before = logs.rows(tmp_path, "training_eval/dev")
    evaluate(f"{trained}@1", tmp_path, Rewritten())
    assert f"are kept in {tmp_path}/aside/1" in caplog.text
    assert logs.rows(tmp_path / "aside/1", "training_eval/dev") == before


def test_score_keeps_what_other_settings_would_replace(answers, tmp_path):
    def accuracy(folder):
        (row,) = logs.read_jsonl(folder / "inference_eval/dev-metrics.jsonl")
        return row["accuracy"]

    out = tmp_path / "out"
    score(out, answers)
    score(out, answers, metrics=["accuracy", "f1"])
    assert not (out / "aside").exists()
    score(out, answers, extract="(yes|no)$")
    assert (accuracy(out / "aside/1"), accuracy(out)) == (50, 100)


OLD_RECORD = {"format_version": 2, "origin": "m", "settings": {"BEAM_SIZE": "1"}, "weights": {}}


@pytest.mark.parametrize(
    "record", [None, "{", json.dumps(OLD_RECORD | {"data": {"eval/a": "", "infer/a": ""}})]
)
def test_results_of_earlier_releases_are_ours(answers, tmp_path, record):
    old = {"config.gin": f"{CONFIG_HEADER}[]\n", "a-predict.jsonl": "{}\n"}
    old |= {"inference_eval/a-000000.jsonl": "{}\n"} | ({"results.json": record} if record else {})
    score(write(tmp_path / "out", old), answers)
    assert texts(tmp_path / "out/aside/1", old) == old


@pytest.mark.slow
def test_other_decoding_from_python_sets_the_first_results_aside(tmp_path):
    tiny_text.write_checkpoint(tmp_path / "model")
    dev = tiny_text.write_csv(tmp_path / "dev.csv", tiny_text.pairs(2))
    data = cli.DataConfig(eval_file=dev, max_decode_length=2, batch_size=2)
    out = tmp_path / "out"
    for temperature in (0.0, 1.0):
        model = models.T5Model(tiny_text.CONFIG, temperature=temperature)
        evaluate(tmp_path / "model", out, model, data)
    for folder, temperature in {out / "aside/1": 0.0, out: 1.0}.items():
        settings = json.loads((folder / "results.json").read_text())["settings"]
        assert (settings["temperature"], settings["dtype"]) == (temperature, "float32")
        assert (folder / "inference_eval/dev-000000.jsonl").exists()


@pytest.mark.slow
def test_a_task_evaluator_goes_through_the_door(run, tmp_path):
    from t5x_metrics import tasks
    from tests.tasks.test_evaluator import STATE, Echo

    class Silent(Echo):
        def predict_batch(self, params, batch):
            return jnp.ones_like(batch["decoder_input_tokens"])

    def evaluator(folder, model):
        options = {"max_examples": 2, "max_decode_length": 8, "partitioner": toy.mesh()}
        return tasks.TaskEvaluator("copy", model, folder, batch_size=2, **options)

    with pytest.raises(ValueError, match=r"`results\.json` from something other than"):
        evaluator(write(tmp_path / "theirs", {"results.json": "{}"}), Echo())
    out, rows = tmp_path / "out", "inference_eval/copy-000001.jsonl"
    echo = evaluator(write(out, {rows: "{}\n"}), Echo())  # As release 0.2 left it.
    with door.locked(to_path(out)), pytest.raises(RuntimeError, match="Another command"):
        echo(STATE, 1)
    for step in (1, 2, 2):
        echo(STATE, step)
    first = (out / rows).read_text()
    evaluator(out, Silent())(STATE, 1)
    assert [path.read_text() for path in sorted(out.glob(f"aside/*/{rows}"))] == ["{}\n", first]
    assert (out / "inference_eval/copy-000002.jsonl").exists()
    train(run, 3, inference_eval=evaluator(run, Echo()))
    assert (run / "inference_eval/copy-000003.jsonl").exists()


@pytest.mark.slow
def test_a_finished_run_of_an_earlier_release_is_started_again_without_complaint(command, tmp_path):
    fixtures = processes.ROOT / "tests/fixtures"
    run = shutil.copytree(fixtures / "run-0.2-lora", tmp_path / "run")
    flags = [f"--gin_file={fixtures}/stored_lora.gin", f"--gin.MODEL_DIR={run}"]
    assert "at step 10 already" in command("train", *flags, "--gin.TRAIN_STEPS=10")
