import itertools
import logging

import numpy as np
import pytest
import seqio
import tensorflow as tf

from t5x_metrics import models, tasks
from tests import tiny_tasks

LENGTHS = {"inputs": 16, "targets": 16}


def take(batches, count):
    return np.concatenate([b["decoder_target_tokens"] for b in itertools.islice(batches, count)])


@pytest.fixture
def sorted_file(tmp_path):
    path = tmp_path / "train.csv"
    path.write_text("inputs,targets\n" + "".join(f"row {i},{i}\n" for i in range(2000)))
    return path


def test_a_file_is_shuffled_whole_and_anew_in_each_epoch(sorted_file):
    task = tasks.file_task(tiny_tasks.VOCABULARY, train_file=sorted_file)
    rows = take(tasks.train_batches(task, None, 100, pack=False), 40)
    first, second = np.split(np.array([int(tiny_tasks.VOCABULARY.decode(row)) for row in rows]), 2)
    assert sorted(first) == sorted(second) == list(range(2000))
    assert abs(np.corrcoef([first, second, np.arange(2000)]) - np.eye(3)).max() < 0.1


@pytest.mark.parametrize("source", ["file", "mixture"])
def test_a_saved_position_gives_the_same_batches_across_epochs(sorted_file, source):
    vocabulary = tasks.load_vocabulary("google-t5/t5-small")  # Its tokeniser counts as stateful.

    def batches(seed=0):
        task = tasks.file_task(vocabulary, train_file=sorted_file) if source == "file" else "tiny"
        return tasks.train_batches(task, None, 64, LENGTHS, seed=seed)

    original, restored = batches(), batches()
    start = take(original, 13)
    restored.set_state(original.get_state())
    np.testing.assert_array_equal(take(restored, 20), take(original, 20))
    np.testing.assert_array_equal(take(batches(), 13), start)
    assert (take(batches(seed=1), 13) != start).any()


def test_a_task_that_runs_python_offers_no_position_and_says_so(caplog):
    def source(split, shuffle_files, seed=None):
        spec = tf.TensorSpec((), tf.string)
        return tf.data.Dataset.from_generator(lambda: tiny_tasks.WORDS, output_signature=spec)

    with caplog.at_level(logging.INFO, "t5x_metrics"):
        batches = tasks.train_batches(
            tiny_tasks.make_task("g", "", tf.identity, source), None, 2, LENGTHS
        )
    assert not hasattr(batches, "get_state")
    assert "read its data again" in caplog.text
    assert take(batches, 1).shape == (2, 16)


def test_task_ids_follow_each_token_through_packing_and_change_nothing_else():
    named = models.T5Model(models.T5Config(), task_names=["upper", "copy"])
    batch = next(tasks.train_batches("tiny", named, 256, LENGTHS))
    ids, tokens = batch.pop("decoder_task_ids"), batch["decoder_target_tokens"]
    letters = tokens > 2
    np.testing.assert_array_equal(ids[letters], tokens[letters] - 3 >= ord("a"))
    np.testing.assert_array_equal(ids == -1, tokens == 0)
    assert any({0, 1} <= set(row) for row in ids)
    assert np.mean(ids[tokens == 1]) == pytest.approx(0.75, abs=0.05)
    np.testing.assert_equal(batch, next(tasks.train_batches("tiny", None, 256, LENGTHS)))


def test_truncation_is_reported(sorted_file, caplog):
    task = tasks.file_task(tiny_tasks.VOCABULARY, train_file=sorted_file)
    tasks.train_batches(task, None, 2, {"inputs": 8, "targets": 8})
    assert "1000 of 2000 inputs in the train data are cut to 8 tokens" in caplog.text


@pytest.mark.parametrize(
    ("task", "model", "lengths", "message"),
    [
        ("tinny", None, LENGTHS, "nearest names are: tiny"),
        ("tiny", None, None, "TASK_FEATURE_LENGTHS must be like"),
        ("tiny", None, {"input": 8, "targets": 8}, "TASK_FEATURE_LENGTHS must be like"),
        ("tiny", models.T5Model(models.T5Config(100)), LENGTHS, "259 tokens.*room for 100"),
        (
            "tiny",
            models.T5Model(models.T5Config(), seqio.UnigramVocabulary(list("abcdef"))),
            LENGTHS,
            "another vocabulary",
        ),
    ],
)
def test_mistakes(task, model, lengths, message):
    with pytest.raises(ValueError, match=message):
        tasks.train_batches(task, model, 4, lengths)


def test_a_position_in_other_data_is_refused(sorted_file):
    def batches(size):
        task = tasks.file_task(tiny_tasks.VOCABULARY, train_file=sorted_file)
        return tasks.train_batches(task, None, size, LENGTHS, pack=False)

    state = batches(4).get_state()
    with pytest.raises(ValueError, match="has changed"):
        batches(2).set_state(state)
    sorted_file.write_text(sorted_file.read_text().replace("row 7,", "edited,"))
    with pytest.raises(ValueError, match="has changed"):
        batches(4).set_state(state)
