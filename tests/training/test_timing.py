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


def busy_for_x_rounds(w, batch, rng):
    """Real work, since on a CPU a step with a callback runs on the host's own thread."""
    return {"slow": tm.Sum(slowly(w, rounds=batch["x"].sum().astype(int)))}


# A host that waits is never ahead of the device. One that does not is ahead once the work is long
# enough, so on a busy machine a test tries again with more.
ROUNDS = (200, 1000, 5000)


@pytest.mark.slow
def test_steps_and_summaries_do_not_wait_and_the_duration_covers_the_work():
    trainer = sgd(Scale(busy_for_x_rounds))
    toy.run(trainer, batch_of(0))
    for rounds in ROUNDS:
        trainer.step(batch_of(rounds))
        for _ in range(4):  # These take no time, so to wait for any step is to wait for all.
            trainer.step(batch_of(0))
        summary = trainer.summarize()
        dispatched = time.perf_counter()
        last_seen_busy = dispatched
        while True:
            now = time.perf_counter()
            if trainer.train_state.step.is_ready():
                break
            last_seen_busy = now
            time.sleep(0.01)
        seconds, ahead_by = summary.result()["timing/seconds"].value, last_seen_busy - dispatched
        assert seconds >= ahead_by
        if ahead_by > seconds / 2:
            return
    pytest.fail("The host waited for the device.")


def test_the_loop_runs_ahead_of_the_device_across_logging_windows(tmp_path):
    def batches(rounds, read_at):
        for step in itertools.count(1):
            read_at[step] = time.perf_counter()
            yield batch_of(rounds if step == 11 else 0)

    for rounds in ROUNDS:
        read_at, folder = {}, tmp_path / str(rounds)
        trainer = sgd(Scale(busy_for_x_rounds))
        tm.train(trainer, batches(rounds, read_at), 25, model_dir=folder, stats_period=5)
        seconds = {row["step"]: row["timing/seconds"] for row in logs.rows(folder)}
        # Prefetching reads a few batches early. The rest are read only if steps are dispatched.
        if read_at[25] - read_at[11] < seconds[15] / 2:
            return
    pytest.fail("The host waited for the device.")


@pytest.mark.slow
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
