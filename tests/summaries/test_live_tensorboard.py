"""TensorBoard's own readers stay open while a run goes back and logs steps again."""

import pytest
from tensorboard.backend.event_processing import event_accumulator, plugin_event_accumulator
from tensorboard.util import tensor_util

import t5x_metrics as tm
from t5x_metrics._src.base.paths import to_path
from t5x_metrics._src.runs.logs import drop_steps, roll_back


def read_as_the_server(reader):
    events = reader.Reload().Tensors("loss")
    return [(event.step, tensor_util.make_ndarray(event.tensor_proto)) for event in events]


def read_as_a_script(reader):
    return [(event.step, event.value) for event in reader.Reload().Scalars("loss")]


@pytest.mark.parametrize(
    ("module", "read"),
    [(plugin_event_accumulator, read_as_the_server), (event_accumulator, read_as_a_script)],
)
def test_each_step_shows_once_with_its_latest_value(tmp_path, module, read):
    live = module.EventAccumulator(str(tmp_path))
    expected = {}
    starts = [(-1, 6), (4, 8), (4, 5), (5, 9), (2, 3), (-1, 2)]
    for start, (restored, killed_at) in enumerate(starts):
        roll_back(to_path(tmp_path), restored)
        expected = {step: value for step, value in expected.items() if step <= restored}
        writer = tm.TensorBoardWriter(tmp_path)
        for step in range(restored + 1, killed_at + 1):
            writer.write_scalars(step, {"loss": start})
            expected[step] = start
        assert read(live) == list(expected.items())
        assert read(module.EventAccumulator(str(tmp_path))) == list(expected.items())


@pytest.mark.parametrize("again", [2, 3])
def test_a_step_that_is_evaluated_again_shows_once(tmp_path, again):
    live = plugin_event_accumulator.EventAccumulator(str(tmp_path))
    writer = tm.TensorBoardWriter(tmp_path)
    for step in (1, 2, 3):
        writer.write_scalars(step, {"loss": 0})
    live.Reload()
    drop_steps(to_path(tmp_path), [again])
    tm.TensorBoardWriter(tmp_path).write_scalars(again, {"loss": 1})
    expected = [(step, step == again) for step in (1, 2, 3)]
    assert sorted(read_as_a_script(event_accumulator.EventAccumulator(str(tmp_path)))) == expected
    if again == 3:  # TensorBoard cannot be told to forget a step in the middle.
        assert read_as_the_server(live) == expected
