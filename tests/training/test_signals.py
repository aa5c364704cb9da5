"""Signals and closed outputs, inside this process."""

import contextlib
import hashlib
import io
import itertools
import os
import signal
import threading
import time

import jax
import jax.numpy as jnp
import pytest

import t5x_metrics as tm
from t5x_metrics._src.base import console
from t5x_metrics._src.base.signals import Interrupts
from tests import logs
from tests.toy import Scale, batch_of, sgd
from tests.training.test_resume import SignalAt


def train(folder, hook):
    options = {"model_dir": folder, "stats_period": 1, "actions": {"TRAIN": [hook]}}
    return tm.train(sgd(Scale()), itertools.repeat(batch_of(1)), 5, **options)


@contextlib.contextmanager
def handling(number, handler):
    previous = signal.signal(number, handler)
    try:
        yield
    finally:
        signal.signal(number, previous)


def test_a_hangup_saves_unless_it_is_ignored_as_under_nohup(tmp_path):
    with handling(signal.SIGHUP, signal.SIG_DFL), pytest.raises(SystemExit, match="129"):
        train(tmp_path, SignalAt(2, signal.SIGHUP))
    assert logs.saved_steps(tmp_path) == [2]
    with handling(signal.SIGHUP, signal.SIG_IGN):
        assert train(tmp_path, SignalAt(3, signal.SIGHUP)).train_state.step == 5


def test_a_print_of_the_users_into_a_closed_pipe_saves(tmp_path):
    reading, writing = os.pipe()

    class Prints(tm.BaseAction):
        def run(self, train_state, metrics_by_task):
            if train_state.step == 2:
                os.close(reading)
            print("a line", flush=True)
            return False

    with (
        open(writing, "w") as pipe,
        contextlib.redirect_stdout(pipe),
        pytest.raises(SystemExit, match="141"),
    ):
        train(tmp_path, Prints())
    assert logs.saved_steps(tmp_path) == [2]


def test_output_to_a_full_disk_does_not_stop_a_run(tmp_path):
    with open("/dev/full", "w") as full, contextlib.redirect_stdout(full):
        assert train(tmp_path, SignalAt(None)).train_state.step == 5


@pytest.mark.slow
def test_ctrl_c_is_answered_while_native_code_holds_the_main_thread():
    answered = []

    class Clocked(io.StringIO):
        def write(self, text):
            answered.append(time.monotonic())

    with contextlib.redirect_stderr(Clocked()), Interrupts():
        started = time.monotonic()
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        hashlib.pbkdf2_hmac("sha256", b"", b"", 4_000_000)  # Like compiling, it runs no handler.
        ended = time.monotonic()
    assert answered[0] < (started + ended) / 2


def test_one_ctrl_c_that_a_launcher_repeats_is_not_a_second():
    reached = []
    with pytest.raises(KeyboardInterrupt), Interrupts():
        signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
        time.sleep(0.7)
        reached.append("after the first")
        signal.raise_signal(signal.SIGINT)
        time.sleep(30)
        reached.append("after the second")
    assert reached == ["after the first"]


@pytest.mark.slow
def test_the_bar_follows_steps_that_are_dispatched_at_once(monkeypatch):
    shown = set()

    @contextlib.contextmanager
    def progress(title, total, start=0):
        yield lambda done, note="": shown.add(done)

    def slow(w, batch, rng):
        square = jnp.full((300, 300), w / 300)
        product = jax.lax.fori_loop(0, 20, lambda _, x: x @ square, square)
        return {"slow": tm.Sum.from_model_output(product)}

    monkeypatch.setattr(console, "progress", progress)
    options = {"eval_period": 10, "eval_batches": {"dev": [batch_of(1)]}, "writers": []}
    tm.train(sgd(Scale(slow)), itertools.repeat(batch_of(1)), 20, **options)
    assert len(shown) > 12
