import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorboardX

import t5x_metrics as tm
from tests import logs
from tests.slow import assert_does_not_wait


@pytest.mark.parametrize(
    ("key", "index", "expected"),
    [("a/b", 0, "g/a/b"), ("a/b", -1, "a/g/b"), ("a/b", 2, "g/a/b"), ("a", -1, "g/a")],
)
def test_assign_group(key, index, expected):
    assert tm.metrics_assign_group({key: 1}, "g", index) == {expected: 1}


def test_statistics_cover_all_elements_of_keys_that_come_and_go():
    aggregator = tm.LogAggregator()
    aggregator.add({"train/loss": jnp.array([1e4, 1e4 + 1]), "rare": 7})
    aggregator.add_list([{}, {"train": {"loss": np.float64(1e4 + 5)}}])
    values = np.array([1e4, 1e4 + 1, 1e4 + 5])
    assert aggregator.get_logs() == pytest.approx(
        {
            "train/aggregated/mean/loss": values.mean(),
            "train/aggregated/std/loss": values.std(),
            "train/aggregated/sample_size/loss": 2,
            "train/last/loss": 1e4 + 5,
            "aggregated/mean/rare": 7,
            "aggregated/std/rare": 0,
            "aggregated/sample_size/rare": 1,
            "last/rare": 7,
        }
    )
    assert aggregator.get_logs() == {}


def test_a_window_of_the_last_logs():
    aggregator = tm.LogAggregator(keep_last=2, provide_latest=False, reset_on_get=False)
    aggregator.add_list([{"old": 1, "x": 100}, {"x": 1}, {"x": 3}])
    expected = {"aggregated/mean/x": 2, "aggregated/std/x": 1, "aggregated/sample_size/x": 2}
    assert aggregator.get_logs() == aggregator.get_logs() == expected


@pytest.mark.parametrize("options", [{"keep_last": 0}, {"keep_last": -2}, {"reset_on_get": False}])
def test_bad_options(options):
    with pytest.raises(ValueError, match="keep_last"):
        tm.LogAggregator(**options)


def test_a_bad_log_is_named_and_changes_nothing():
    aggregator = tm.LogAggregator(provide_mean=False)
    aggregator.add({"x": 1})
    with pytest.raises(TypeError, match="'note'"):
        aggregator.add({"x": 2, "note": "text"})
    assert aggregator.get_logs() == {"last/x": 1}


@pytest.mark.slow
def test_add_does_not_wait_and_survives_donation():
    def add(pending):
        aggregator.get_logs()  # Forgets an earlier try.
        aggregator.add({"x": jnp.float32(2)})
        aggregator.add({"x": pending})

    aggregator = tm.LogAggregator()
    add(jnp.float32(4))  # Compiles.
    pending = assert_does_not_wait(add)
    jax.jit(jnp.negative, donate_argnums=0)(pending)
    values = aggregator.get_logs()
    assert (values["aggregated/mean/x"], values["last/x"]) == (3, 4)


@pytest.mark.parametrize("keep_last", [-1, 5])
def test_memory_is_bounded(keep_last):
    aggregator, live = tm.LogAggregator(keep_last), []
    for _ in range(2):
        aggregator.add_list({"x": jnp.float32(i)} for i in range(100))
        live.append(len(jax.live_arrays()))
    assert live[1] <= live[0]


def test_loss_saver_totals_and_writes(tmp_path):
    saver = tm.LossSaver(tm.JsonlWriter(tmp_path))
    assert math.isnan(saver.average_loss)
    saver.add(jnp.bfloat16(1.5), step=1)
    saver.accumulate(2.5)  # Another loss than the one that was written.
    saver.accumulate(np.array([0.1]))
    saver.add(2, step=2, epoch=0)
    assert (saver.total_loss, saver.average_loss) == (2.6, 1.3)
    expected = [{"step": 1, "loss": 1.5}, {"step": 2, "loss (epoch 0)": 2}]
    assert logs.read_jsonl(tmp_path / "metrics.jsonl") == expected
    saver.clear()
    saver.accumulate(5)
    assert (saver.total_loss, tm.LossSaver.mean_reduce([1, np.float32(2)])) == (5, 1.5)
    with pytest.raises(ValueError, match=r"\(2,\)"):
        saver.accumulate(np.ones(2))


def test_loss_saver_on_a_writer_with_add_scalar(tmp_path):
    with tensorboardX.SummaryWriter(str(tmp_path)) as writer:
        tm.LossSaver(writer).add(0.5, step=3)
    assert logs.curve(tmp_path, "loss") == [(3, 0.5)]
    with pytest.raises(TypeError, match="no writer"):
        tm.LossSaver("logs")


def test_host_numbers_keep_their_digits():
    aggregator = tm.LogAggregator()
    aggregator.add_list([{"t": 1_700_000_001}, {"t": 1.7e9 + 31}])
    assert aggregator.get_logs()["aggregated/std/t"] == pytest.approx(15)
