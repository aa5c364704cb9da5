"""What release 0.1 pickled loads, and goes on to the right values."""

import dataclasses
import math
import pickle
import pkgutil
import sys

import clu.values
import jax
import numpy as np
import pytest

import t5x_metrics as tm
from t5x_metrics import cli
from t5x_metrics._src.base import old_modules
from tests import logs, pickles, processes

FIXTURE = processes.ROOT / "tests/fixtures/pickles-0.1.pkl"
STORED = pickle.loads(FIXTURE.read_bytes())


def load(name):
    return pickle.loads(STORED[name])


def load_with_jax(name):
    try:
        load("jax_alone")
    except Exception as error:
        pytest.skip(f"This JAX does not load the pickles of the one that made the fixture: {error}")
    return load(name)


def assert_close(actual, expected):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), actual, expected)


def value(metric):
    return tm.set_time_metrics_duration(metric, 2.0).compute()


@pytest.mark.parametrize(("name", "read"), [("metrics", load), ("device_metrics", load_with_jax)])
def test_every_metric_goes_on_merging(name, read):
    stored, more = read(name), pickles.metrics([3.0, 8.0], [1, 0, 2])
    public = [getattr(tm.metrics, name) for name in tm.metrics.__all__]
    classes = {cls for cls in public if isinstance(cls, type) and issubclass(cls, tm.Metric)}
    assert {type(metric) for metric in stored.values()} <= classes
    assert len(stored) == 18  # All that 0.1 had.

    merged = {name: value(metric.merge(more[name])) for name, metric in stored.items()}
    fresh = pickles.first_metrics()
    assert_close(merged, {name: value(fresh[name].merge(more[name])) for name in fresh})
    values = [1, 2, 6, 3, 8]
    expected = {"Average": 4, "Std": np.std(values), "Sum": 20, "Min": 1, "Accuracy": 5 / 6}
    assert_close({name: merged[name] for name in expected}, expected)


def test_an_accumulator_goes_on_exactly():
    accumulator = jax.jit(tm.Accumulator.add)(load_with_jax("accumulator"), pickles.counts())
    values = accumulator.compute(duration=2.0)
    assert values["tokens"] == 4 * 2**30
    assert (values["Average"], values["AveragePerStep"], values["Max"]) == (3, 9, 6)
    assert values["Std"] == pytest.approx(np.std([1, 2, 6]))
    assert values["Histogram"]["count"] == 12


def test_running_goes_on():
    running = load_with_jax("running")
    running.update([11.0])
    assert running.compute() == 5


@pytest.mark.parametrize(("name", "read"), [("recent", load), ("aggregator", load_with_jax)])
def test_a_log_aggregator_goes_on(name, read):
    aggregator = read(name)
    aggregator.add({"loss": 3.0})
    found = aggregator.get_logs()
    assert (found["aggregated/mean/loss"], found["aggregated/std/loss"]) == (2, 1)


def test_a_loss_saver_and_writers_go_on(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    saver = load("saver")
    saver.add(2.0, step=2)
    saver.accumulate(2.0)
    assert saver.average_loss == 1.5
    assert logs.rows(tmp_path, "logs") == [{"step": 2, "loss": 2}]
    for writer in load("writers"):
        writer.write_scalars(3, {"loss": 4, "a/detail": 5})
    assert capsys.readouterr().out == "step 3  loss 4\n"
    assert logs.curve(tmp_path / "logs", "loss") == [(3, 4)]


def test_a_result_keeps_its_state_and_values():
    result = load("result")
    assert (result.stopped_by, result.diverged) == ("EarlyStoppingAction", False)
    assert result.metrics["train"]["sizes"].value.sum() == 3
    state = jax.tree.map(lambda leaf: 2 * leaf, result.train_state)
    assert (state.step, state.params["w"].tolist()) == (14, [2, 2])
    measured = load("weight_metrics").compute_metrics(state.params, result.train_state, state)
    assert measured["weight_update_rms/w"].compute() == 1


def test_hooks_keep_their_settings_and_history():
    def stops(hook, task, tag, number):
        return hook.run(None, {task: {tag: clu.values.Scalar(number)}})

    hooks = load("hooks")
    guard, on_nan, _ = hooks[tm.ActionMode.TRAIN]
    (stopping,) = hooks[tm.ActionMode.TRAIN_EVAL]
    assert stops(stopping, "dev", "loss", 2.75)
    assert [stops(guard, "train", "non_finite/most_in_a_row", n) for n in (2, 3)] == [False, True]
    assert stops(on_nan, "train", "loss", math.nan)


def test_a_profiler_records_into_its_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    profiler = load("hooks")[tm.ActionMode.TRAIN][-1]
    assert profiler.steps == range(4, 6)
    profiler.step_recorder.start()
    profiler.step_recorder.stop()
    assert list(tmp_path.glob("profile/**/*.xplane.pb"))


def test_settings_equal_new_ones():
    made = cli.DataConfig(eval_file="dev.tsv", labels={0: "no"}, batch_size=4)
    assert dataclasses.asdict(load("data")) == dataclasses.asdict(made)
    assert tm.AuxLosses.as_logs(load("named")) == {"balance_loss": 0.5}


@pytest.mark.slow
def test_a_model_computes_what_a_new_one_does():
    stored, made = load("model"), pickles.model()
    assert stored.config == made.config
    params = jax.jit(made.get_initial_variables)(jax.random.key(0))["params"]
    batch = {
        "encoder_input_tokens": np.array([[5, 6, 1]]),
        "decoder_input_tokens": np.array([[0, 3, 4]]),
        "decoder_target_tokens": np.array([[3, 4, 1]]),
    }

    def outputs(model):
        loss, _ = model.loss_fn(params, batch, None)
        return loss, model.predict_batch(params, batch)

    assert_close(*(jax.jit(outputs, static_argnums=0)(model) for model in (stored, made)))


def test_every_old_name_leads_to_something():
    for old, new in old_modules.new_names().items():
        if ".t5x_plugin." not in old:  # That needs T5X.
            module, _, name = old.rpartition(".")
            assert getattr(sys.modules[module], name) is pkgutil.resolve_name(new)


@pytest.mark.slow
@pytest.mark.parametrize("first", ["metrics._statistics\nAverage", "_support.files\nLogFile"])
def test_a_pickle_may_be_the_first_to_import_the_package(first):
    reference = f"ct5x_metrics.{first}\n.".encode()  # Only the name of a class.
    processes.run([sys.executable, "-c", f"import pickle; pickle.loads({reference!r})"])
