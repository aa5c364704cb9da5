import gzip
import inspect
import itertools
import math
import pickle

import clu.values
import jax
import numpy as np
import pytest

import t5x_metrics as tm
from t5x_metrics import models
from t5x_metrics._src.base.encoding import decode, encode
from tests import logs, toy
from tests.toy import Scale, batch_of, sgd

ONES = itertools.repeat(batch_of(1))
DEV = {"dev": [batch_of(1)]}


class StepAsScore:
    task_names = ("dev",)

    def __call__(self, train_state, step, on_batch):
        return {"dev": {"score": clu.values.Scalar(step)}}


@pytest.mark.parametrize(
    ("options", "values", "stops_at"),
    [
        ({"mode": "min"}, [3, 2, 1, 1, 0.5, 0.6, 0.7], 6),
        ({"mode": "max", "patience": 2}, [1, 2, 2], 2),
        ({"mode": "min", "patience": 2, "atol": 0.5}, [3, 2, 1.6], 2),
        ({"mode": "max", "patience": 2, "rtol": 0.1}, [-10, -8, -7.5], 2),
        ({"mode": "min"}, [math.nan, 2, math.nan, math.nan], 3),
    ],
)
def test_early_stopping(options, values, stops_at):
    hook = tm.EarlyStoppingAction(("dev", "x"), **options)
    stops = [hook.run(None, {"dev": {"x": clu.values.Scalar(value)}}) for value in values]
    assert stops.index(True) == stops_at


def test_hooks_run_in_all_three_modes_on_that_steps_state():
    seen = []

    class Record(tm.BaseAction):
        def run(self, train_state, metrics_by_task):
            ((task, values),) = metrics_by_task.items()
            value = values.get("loss") or values["score"]
            seen.append((int(train_state.step), task, value.value))
            return False

    actions = {"TRAIN": [Record()], tm.ActionMode.TRAIN_EVAL: [Record()], "INFER_EVAL": [Record()]}
    options = {"eval_batches": DEV, "inference_eval": StepAsScore(), "eval_at_start": True}
    tm.train(sgd(Scale(), 1.0), ONES, 3, stats_period=2, actions=actions, writers=[], **options)
    assert seen == [(2, "train", 0.5), (3, "train", -1), (3, "dev", -2), (3, "dev", 3)]


@pytest.mark.slow
def test_early_stopping_across_a_restart_and_a_relaunch(tmp_path):
    def train(folder, batches):
        hook = tm.EarlyStoppingAction(("dev", "loss"), "min", patience=3)
        options = {"eval_period": 2, "eval_batches": DEV, "actions": {"TRAIN_EVAL": [hook]}}
        return tm.train(sgd(Scale(), 1.0), batches, 20, model_dir=tmp_path / folder, **options)

    batches = [batch_of(1)] * 4 + [batch_of(-1)] * 16
    unbroken = train("a", batches)
    assert (unbroken.train_state.step, unbroken.stopped_by) == (8, "EarlyStoppingAction")
    with pytest.raises(ValueError, match="data ended"):
        train("b", batches[:7])
    assert train("b", batches).train_state.step == 8
    assert [row["step"] for row in logs.rows(tmp_path / "b")] == [8]
    relaunched = train("b", batches)
    assert (relaunched.train_state.step, relaunched.stopped_by) == (8, "EarlyStoppingAction")


@pytest.mark.parametrize(
    ("options", "values", "stops_at"),
    [
        ({}, [1, 3, 2, 1.5, 0], 3),  # Each improves on the one before, but not on the best.
        ({}, [3, 3, 3, 2, 2, 2, 2], 6),
        ({"patience": 1}, [3, 2, 2], 2),
        ({"atol": 1}, [5, 4.5, 4.2, 3.9, 3.5, 3.2, 3], 6),  # Small gains add up.
        ({"mode": "max"}, [1, 2, 3, 1, 2, 2.5], 5),
        ({}, [math.nan, math.nan, 5, math.nan, -math.inf, 5], 5),
        ({}, [math.nan] * 3, 2),
    ],
)
def test_early_stopping_against_the_best_with_a_restart_at_every_value(options, values, stops_at):
    options = {"mode": "min", "patience": 3, "against": "best", **options}
    state, stops = [], []
    for value in values:
        hook = tm.EarlyStoppingAction(("dev", "score"), **options)
        hook.set_state(state)
        stops.append(hook.run(None, {"dev": {"score": clu.values.Scalar(value)}}))
        state = decode(encode(hook.get_state()))
    assert stops.index(True) == stops_at


def test_a_hook_logs_to_the_runs_writers(tmp_path):
    class LogWeight(tm.BaseAction):
        def run(self, train_state, metrics_by_task, writer):
            (task,) = metrics_by_task
            writer.write_scalars(train_state.step, {f"w/{task}": train_state.params["w"]})

    options = {"stats_period": 2, "eval_batches": DEV, "model_dir": tmp_path / "run"}
    options["writers"] = [tm.JsonlWriter, tm.JsonlWriter(tmp_path / "train")]
    actions = {"TRAIN": [LogWeight()], "TRAIN_EVAL": [LogWeight()]}
    tm.train(sgd(Scale(), 1.0), ONES, 3, actions=actions, **options)
    for folder in (tmp_path, tmp_path / "run"):
        found = [(row["loss"], row["w/train"], row.get("w/dev")) for row in logs.rows(folder)]
        assert found == [(0.5, -1, None), (-1, -2, -2)]


def test_terminate_on_nan():
    batches, actions = (
        [batch_of(1)] * 2 + [batch_of(np.inf)] * 8,
        {"TRAIN": [tm.TerminateOnNanAction("train")]},
    )
    result = tm.train(sgd(Scale()), batches, 10, stats_period=2, actions=actions, writers=[])
    assert (result.train_state.step, result.diverged) == (4, True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"actions": {"TRAIN": [tm.TerminateOnNanAction("train", "los")]}},
            "mean 'loss'.*timing/seqs",
        ),
        (
            {"actions": {"TRAIN_EVAL": [tm.TerminateOnNanAction("dev", "acc")]}},
            "metrics are: count, loss, mean",
        ),
        ({"actions": {"TRAIN_EVAL": [tm.TerminateOnNanAction("val")]}}, "tasks are: dev"),
        ({"actions": {"INFER_EVAL": [tm.TerminateOnNanAction("dev")]}}, "would never run"),
        ({"actions": {"EVAL": []}}, "no hook mode"),
        ({"actions": {"TRAIN": [tm.NonFiniteGuard]}}, "brackets"),
        ({"actions": {"TRAIN_EVAL": [tm.NonFiniteGuard()]}}, "under TRAIN"),
        ({"keep_best": ("dev", "acc")}, "metrics are: count, loss, mean"),
        ({"keep_best": ("train", "loss"), "checkpoint_period": 150}, "a multiple of"),
        ({"keep_best": ("val", "loss")}, "tasks are: dev, train"),
    ],
)
def test_a_misbound_hook_is_refused_before_training(options, message):
    trainer = sgd(Scale(toy.mean_and_count))
    with pytest.raises((TypeError, ValueError), match=message):
        tm.train(trainer, ONES, 1, eval_batches=DEV, **options)
    assert not trainer.has_state


def test_a_misspelt_inference_metric_costs_no_training(tmp_path):
    def train(metric):
        actions = {"INFER_EVAL": [tm.TerminateOnNanAction("dev", metric)]}
        options = {"eval_period": 2, "inference_eval": StepAsScore(), "actions": actions}
        tm.train(sgd(Scale()), ONES, 4, model_dir=tmp_path, **options)

    with pytest.raises(ValueError, match="metrics are: score"):
        train("scor")
    assert logs.saved_steps(tmp_path) == [2]
    train("score")
    assert [row["step"] for row in logs.rows(tmp_path, "inference_eval/dev")] == [2, 4]


@pytest.mark.parametrize("bad", [np.nan, np.inf, 1e30])
@pytest.mark.slow
def test_the_guard_skips_a_step_and_keeps_it_out_of_the_averages(tmp_path, caplog, bad):
    def train(values, **options):
        trainer = tm.Trainer(Scale(toy.mean_and_count), learning_rate=0.1, partitioner=toy.mesh())
        return tm.train(trainer, map(batch_of, values), len(values), **options)

    guarded = train([2, bad, 4], model_dir=tmp_path, actions={"TRAIN": [tm.NonFiniteGuard(2)]})
    clean = train([2, 4]).train_state
    for part in ("params", "opt_state"):
        jax.tree.map(
            np.testing.assert_allclose, getattr(guarded.train_state, part), getattr(clean, part)
        )
    (row,) = logs.rows(tmp_path)
    assert (row["loss"], row["mean"], row["count"]) == pytest.approx((2.8, 3, 2), rel=1e-4)
    assert (row["timing/seqs"], row["non_finite/count"], guarded.stopped_by) == (3, 1, None)
    assert (row["non_finite/first_step"], row["non_finite/first_parameter"]) == (2, "w")
    assert "Step 2 was not finite, in w" in caplog.text


def test_the_guard_names_the_parameter_whose_gradient_broke():
    class Root:
        def get_initial_variables(self, *args):
            return {"params": {"a": 1.0, "b": 0.0, "c": 1.0}}

        def loss_fn(self, params, batch, rng):
            return params["a"] + params["b"] ** 0.5 + params["c"], {}

    actions = {"TRAIN": [tm.NonFiniteGuard()]}
    result = tm.train(sgd(Root(), 0.1, max_grad_norm=1.0), ONES, 1, actions=actions, writers=[])
    assert result.metrics["train"]["non_finite/first_parameter"].value == "b"


def test_the_guard_stops_after_enough_in_a_row_across_windows(tmp_path):
    values = [np.nan, np.nan, 1, np.nan, np.nan, np.nan, 1, 1]
    options = {"stats_period": 2, "actions": {"TRAIN": [tm.NonFiniteGuard(3)]}}
    result = tm.train(sgd(Scale(), 0.25), map(batch_of, values), 8, model_dir=tmp_path, **options)
    assert (result.train_state.step, result.train_state.params["w"], result.diverged) == (
        6,
        0.75,
        True,
    )
    assert [row["non_finite/count"] for row in logs.rows(tmp_path)] == [2, 1, 2]


def test_the_profiler_records_its_range_of_steps(tmp_path):
    actions = {"TRAIN": [tm.ProfilerAction(tmp_path, first_step=3, num_steps=2)]}
    tm.train(sgd(Scale()), ONES, 6, actions=actions, writers=[])
    (trace,) = tmp_path.rglob("*.trace.json.gz")
    text = gzip.decompress(trace.read_bytes()).decode()
    assert [step for step in range(8) if f'"step_num":"{step}"' in text] == [3, 4]


def test_state_of_every_supported_kind_is_stored_unchanged():
    state = {"$x": (1, 2**100), 3: [b"\xff", None, -math.inf], "a": np.eye(2, dtype=np.int8)}
    restored = decode(encode(state))
    assert restored.pop("a").tobytes() == state.pop("a").tobytes()
    assert restored == state
    with pytest.raises(TypeError, match="a set"):
        encode({"seen": {1}})


@pytest.mark.slow
def test_the_guard_and_the_checkpoints_watch_mutable_state_too(tmp_path):
    class Statistics(Scale):
        def get_initial_variables(self, rng, *args):
            state = {"sum": 0.0, "least": np.inf, "key": jax.random.key(1)}
            return {**super().get_initial_variables(rng, *args), "stats": state}

        def loss_fn(self, params, batch, rng, state):
            stats = state["stats"]
            return params["w"], ({}, {"stats": {**stats, "sum": stats["sum"] + batch["x"].sum()}})

    batches = [batch_of(1), batch_of(np.nan), batch_of(2)]
    options = {"model_dir": tmp_path, "checkpoint_period": 1, "keep_checkpoints": 1}
    assert tm.train(sgd(Statistics()), batches, 3, **options).diverged
    assert logs.saved_steps(tmp_path) == [1]
    tm.train(sgd(Statistics()), batches, 3, actions={"TRAIN": [tm.NonFiniteGuard()]}, **options)
    restarted = sgd(Statistics())
    restarted.initialize(batches[0], models.load_variables(tmp_path))
    assert restarted.train_state.flax_mutables["stats"]["sum"] == 3


def test_a_window_that_a_hook_failed_on_is_shown_again_after_a_resume(tmp_path):
    seen = []

    class FailsOnce(tm.BaseAction):
        def run(self, train_state, metrics_by_task):
            seen.append(int(train_state.step))
            return 1 / (len(seen) != 2) < 0

    options = {"model_dir": tmp_path, "stats_period": 1, "checkpoint_period": 1}
    with pytest.raises(ZeroDivisionError):
        tm.train(sgd(Scale()), ONES, 3, actions={"TRAIN": [FailsOnce()]}, **options)
    tm.train(sgd(Scale()), ONES, 3, actions={"TRAIN": [FailsOnce()]}, **options)
    assert seen == [1, 2, 2, 3]


def test_a_subclass_of_the_guard_reports_divergence_too():
    class Strict(tm.NonFiniteGuard):
        pass

    options = {"stats_period": 1, "writers": [], "actions": {"TRAIN": [Strict(1)]}}
    result = tm.train(sgd(Scale()), [batch_of(float("nan"))] * 3, 3, **options)
    assert (result.stopped_by, result.diverged) == ("Strict", True)


def test_a_hook_gets_the_guards_and_the_profilers_powers_by_their_protocols():
    class Recorder:
        def __init__(self):
            self.is_recording, self.switches = False, []

        def start(self):
            self.is_recording = True
            self.switches.append(("on", int(trainer.train_state.step)))

        def stop(self):
            self.is_recording = False
            self.switches.append(("off", int(trainer.train_state.step)))

    class Records:
        acts_on_steps, steps, step_recorder = True, {2, 4}, Recorder()

        def run(self, train_state, metrics_by_task):
            pytest.fail("A window waited for a recorder.")

    class Guards:
        acts_on_steps = skips_non_finite = detects_divergence = True

        def run(self, train_state, metrics_by_task):
            return True

    trainer, batches = sgd(Scale(), 0.25), map(batch_of, [1, np.nan, 1, np.nan])
    result = tm.train(trainer, batches, 4, actions={"TRAIN": [Records(), Guards()]}, writers=[])
    assert Records.step_recorder.switches == [("on", 1), ("off", 2), ("on", 3), ("off", 4)]
    assert (result.train_state.params["w"], result.train_state.skipped_in_a_row) == (0.5, 1)
    assert (result.stopped_by, result.diverged) == ("Guards", True)


@pytest.mark.parametrize("format_version", [1, 2])
def test_a_diverged_run_says_so_when_relaunched_without_its_hook(tmp_path, format_version):
    options = {"model_dir": tmp_path, "stats_period": 1, "writers": []}
    batches = [batch_of(np.nan)] * 3
    tm.train(sgd(Scale()), batches, 3, actions={"TRAIN": [tm.NonFiniteGuard(1)]}, **options)
    if format_version == 1:
        path = tmp_path / "checkpoints/1/progress.json"
        progress = decode(path.read_bytes()) | {"format_version": 1}
        del progress["diverged"]
        path.write_bytes(encode(progress))
    result = tm.train(sgd(Scale()), batches, 3, **options)
    assert (result.train_state.step, result.diverged) == (1, True)


def test_train_can_be_pickled_and_bound_by_gin():
    assert pickle.loads(pickle.dumps(tm.train)) is tm.train
    assert inspect.getfullargspec(tm.train).args == ["trainer", "batches", "train_steps"]
