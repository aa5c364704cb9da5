"""A limit on the size of files makes writes fail as a full disk does, also in their middle."""

import contextlib
import itertools
import resource

import pytest

import t5x_metrics as tm
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.runs.logs import roll_back
from tests import logs
from tests.toy import Scale, batch_of, sgd


def limit_files_to(size):
    _, most = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (most if size is None else size, most))


@contextlib.contextmanager
def room_for(size):
    limit_files_to(size)
    try:
        yield
    finally:
        limit_files_to(None)


@pytest.mark.parametrize("size", [0, 22, 30, 100])
def test_writers_leave_no_torn_write_and_catch_up(tmp_path, size):
    writer = tm.MultiWriter([tm.JsonlWriter(tmp_path), tm.TensorBoardWriter(tmp_path)])
    writer.write_scalars(1, {"loss": 1})
    writer.flush()
    with room_for(size):
        writer.write_scalars(1, {"a value that extends the row": 7})
        for step in (2, 3):
            writer.write_scalars(step, {"loss": step})
            writer.write_scalars(step, {"more": step})
        writer.flush()
    assert logs.read_jsonl(tmp_path / "metrics.jsonl")[0]["loss"] == 1
    writer.write_scalars(4, {"loss": 4})
    writer.close()
    assert logs.read_jsonl(tmp_path / "metrics.jsonl") == [
        {"step": 1, "loss": 1, "a value that extends the row": 7},
        {"step": 2, "loss": 2, "more": 2},
        {"step": 3, "loss": 3, "more": 3},
        {"step": 4, "loss": 4},
    ]
    assert logs.curve(tmp_path, "loss") == [(step, step) for step in (1, 2, 3, 4)]


def test_a_torn_record_that_release_0_1_wrote_on_from_is_dropped_alone(tmp_path):
    writer = tm.TensorBoardWriter(tmp_path)
    for step in range(1, 6):
        writer.write_scalars(step, {"loss": step})
        if step == 2:
            (events,) = tmp_path.iterdir()
            events.write_bytes(events.read_bytes()[:-9])
    roll_back(to_path(tmp_path), 4)
    assert logs.curve(tmp_path, "loss") == [(1, 1), (3, 3), (4, 4)]


@pytest.mark.slow
def test_no_checkpoint_counts_while_the_logs_lack_a_row(tmp_path):
    class FillTheDisk(tm.BaseAction):
        def run(self, train_state, metrics_by_task):
            if train_state.step == 25:  # A checkpoint's files are smaller than the logs by now.
                limit_files_to((tmp_path / "train/metrics.jsonl").stat().st_size + 10)
            return False

    def train(**options):
        options |= {"model_dir": tmp_path, "stats_period": 1, "checkpoint_period": 20}
        options["writers"] = [tm.JsonlWriter, tm.TensorBoardWriter]
        tm.train(sgd(Scale()), itertools.repeat(batch_of(1)), 45, **options)

    with pytest.raises(OSError, match="logs cannot be written"), room_for(None):
        train(actions={"TRAIN": [FillTheDisk()]})
    assert not (tmp_path / "checkpoints/40/progress.json").exists()
    train()
    assert [row["step"] for row in logs.rows(tmp_path)] == list(range(1, 46))
    assert [step for step, _ in logs.curve(tmp_path / "train", "loss")] == list(range(1, 46))
