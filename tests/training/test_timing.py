"""What durations include. No test here depends on how fast the machine is."""

import itertools
import time

import jax
import numpy as np
import pytest

import t5x_metrics as tm
from tests import logs, toy
from tests.slow import slowly
from tests.toy import Scale, batch_of, sgd


def sleeping(seconds):
    """A metric whose computation keeps the device busy for at least `seconds`."""

    def sleep(x):
        time.sleep(seconds)
        return x

    def metrics(w, batch, rng):
        x = batch["x"].sum()
        return {"slept": tm.Sum(jax.pure_callback(sleep, jax.ShapeDtypeStruct((), x.dtype), x))}

    return metrics


def test_five_steps_of_a_fifth_of_a_second():
    trainer = sgd(Scale(sleeping(0.2)))
    toy.run(trainer, batch_of(1))
    start = time.perf_counter()
    trainer.evaluate([batch_of(1)])  # Stops the clock until the next step.
    logged = toy.run(trainer, *[batch_of(1)] * 5)
    assert 5 / (time.perf_counter() - start) <= logged["timing/steps_per_second"] <= 5


def test_the_host_does_not_wait_and_the_duration_covers_the_work():
    trainer = sgd(Scale(lambda w, batch, rng: {"slow": tm.Sum(slowly(w, rounds=100))}))
    toy.run(trainer, batch_of(1))
    with jax.transfer_guard_device_to_host("disallow"):
        for _ in range(5):
            trainer.step(batch_of(1))
        summary = trainer.summarize()
    dispatched = time.perf_counter()
    assert not trainer.train_state.step.is_ready()
    assert not summary.done()
    while not trainer.train_state.step.is_ready():
        still_busy = time.perf_counter()
        time.sleep(0.01)
    assert summary.result()["timing/seconds"].value >= still_busy - dispatched


def test_compiling_evaluating_and_saving_are_reported_apart(tmp_path):
    def slow_to_trace(w, batch, rng):
        time.sleep(0.5 * (len(batch["x"]) == 2))
        return sleeping(0.05)(w, batch, rng)

    class SlowToSave:
        def __init__(self):
            self._batches = itertools.chain([batch_of(1)] * 2, itertools.repeat(batch_of(1, 1)))

        def __iter__(self):
            return self

        def __next__(self):
            return next(self._batches)

        def get_state(self):
            time.sleep(0.5)

        def set_state(self, state):
            raise AssertionError("There is nothing to resume.")

    def slow_to_read():
        time.sleep(0.5)
        yield batch_of(1)

    start = time.perf_counter()
    periods = {"stats_period": 10, "eval_period": 4, "checkpoint_period": 7}
    evaluation = {"eval_batches": {"dev": slow_to_read}}
    tm.train(
        sgd(Scale(slow_to_trace)), SlowToSave(), 10, model_dir=tmp_path, **periods, **evaluation
    )
    (row,) = logs.rows(tmp_path)
    apart = [row[f"timing/{name}_seconds"] for name in ("compilation", "evaluate", "checkpoint")]
    assert np.all(np.array(apart) >= [0.5, 1.5, 1.0])
    # Were any of them counted as steps too, the parts would add up to more than the whole.
    before_the_row = row["timing/uptime"] - 0.5 - 1.0 - 0.5
    assert 0.5 <= row["timing/seconds"] <= before_the_row
    assert row["timing/seconds"] + sum(apart) <= time.perf_counter() - start
    assert row["timing/steps_per_second"] == pytest.approx(10 / row["timing/seconds"])


def test_waiting_for_data_is_reported_and_counts_in_the_rate():
    def batches():
        for index in itertools.count():
            time.sleep(0.5 * (index == 5))
            yield batch_of(1)

    logged = toy.plain(tm.train(sgd(Scale()), batches(), 6, writers=[]).metrics["train"])
    assert 0.1 < logged["timing/data_seconds"] <= logged["timing/seconds"]
