import itertools
import json

import numpy as np
import pytest
import seqio
import tensorflow as tf

from t5x_metrics._src.data.batches import TrainBatches, batches_in_order
from t5x_metrics._src.data.encoder_decoder import ApartRows
from t5x_metrics._src.data.source import count_lengths, report_truncation, training_lengths
from t5x_metrics._src.loop.epochs import EpochReader
from t5x_metrics._src.loop.feed import Feed
from tests import tiny_text, toy

LENGTHS = {"inputs": 40, "targets": 16}
PACKED, UNPACKED = ApartRows(LENGTHS), ApartRows(LENGTHS, pack=False)


class Numbers:
    """A text is its ids. 0 is a token like any other."""

    vocab_size, eos_id = 10_000, 9_999

    def encode(self, text):
        return [int(word) for word in text.split()]


def numbered(tokenized, count):
    return tokenized([(str(number), "0") for number in range(count)], Numbers())


def examples_of(batches, count):
    tokens = np.concatenate([b["encoder_input_tokens"] for b in itertools.islice(batches, count)])
    return tokens[:, 0].tolist()


@pytest.mark.parametrize("pack", [True, False])
@pytest.mark.slow
def test_the_rows_are_those_that_seqio_makes(tokenized, pack):
    pairs, vocabulary = tiny_text.pairs(1500), tiny_text.vocabulary()  # Two parts of the file.
    lengths = {"inputs": 24, "targets": 8}  # Some examples are cut.

    def cut(ids, name):
        return [*ids[:23], 1] if name == "inputs" else [*ids, 1][:8]

    ragged = {
        name: tf.ragged.constant([cut(vocabulary.encode(text), name) for text in side])
        for name, side in zip(lengths, zip(*pairs, strict=True), strict=True)
    }
    examples = tf.data.Dataset.from_tensor_slices(ragged).map(lambda example: example)
    converted = seqio.EncDecFeatureConverter(pack=pack)(examples, lengths)
    theirs = next(converted.batch(1500).as_numpy_iterator())
    # seqio packs as many examples at a time as a row has tokens.
    source = tokenized(pairs)
    groups = (
        [source[n] for n in range(start, min(start + 24, 1500))] for start in range(0, 1500, 24)
    )
    layout = ApartRows(lengths, pack)
    ours = layout.to_batch([row for group in groups for row in layout.fill_rows(group)])
    assert (len(theirs["encoder_input_tokens"]) < 1400) == pack
    for name, array in theirs.items():
        if name == "decoder_input_tokens":  # seqio also shifts the EOS into the padding.
            array = array * theirs["decoder_loss_weights"]
        np.testing.assert_array_equal(ours[name], array, err_msg=name, strict=True)


def test_id_0_is_a_token(tokenized):
    source = tokenized([("0 5 0", "0"), ("", "7 0")], Numbers())
    lengths, end = {"inputs": 6, "targets": 6}, Numbers.eos_id
    (packed,) = batches_in_order(source, 2, ApartRows(lengths), 4, shard=(0, 1))
    assert packed["encoder_segment_ids"].tolist() == [[1, 1, 1, 1, 2, 0]]
    assert packed["decoder_target_tokens"].tolist() == [[0, end, 7, 0, end, 0]]
    assert packed["decoder_loss_weights"].tolist() == [[1, 1, 1, 1, 1, 0]]
    assert packed["decoder_positions"].tolist() == [[0, 1, 0, 1, 2, 0]]
    unpacked = ApartRows(lengths, pack=False, with_lengths=source.uses_id_0)
    (alone,) = batches_in_order(source, 2, unpacked, 4, shard=(0, 1))
    assert (alone["encoder_lengths"].tolist(), alone["decoder_lengths"].tolist()) == (
        [4, 1],
        [2, 3],
    )


def test_a_sorted_file_is_shuffled_whole_and_anew_in_each_epoch(tokenized):
    source = numbered(tokenized, 3000)
    batches = TrainBatches(source, UNPACKED, 100)
    first, second = examples_of(batches, 30), examples_of(batches, 30)
    assert sorted(first) == sorted(second) == list(range(3000))
    assert abs(np.corrcoef([first, second, range(3000)])[np.triu_indices(3, 1)]).max() < 0.08
    assert examples_of(TrainBatches(source, UNPACKED, 100, seed=1), 1) != first[:100]


def test_grain_shuffles_as_it_did_for_stored_runs(tokenized):
    batches = TrainBatches(numbered(tokenized, 6), UNPACKED, 12, seed=3)
    assert examples_of(batches, 1) == [4, 3, 0, 1, 2, 5, 5, 0, 4, 3, 2, 1]


def test_the_batches_do_not_depend_on_the_number_of_processes(tokenized):
    source = tokenized(tiny_text.pairs(50))
    whole = TrainBatches(source, PACKED, 6)
    shards = [TrainBatches(source, PACKED, 6, shard=(index, 3)) for index in range(3)]
    for _ in range(12):
        parts = [next(shard) for shard in shards]
        for name, array in next(whole).items():
            np.testing.assert_array_equal(np.concatenate([part[name] for part in parts]), array)


def test_a_shard_of_the_last_batch_may_be_empty(tokenized):
    source = numbered(tokenized, 5)
    shards = [batches_in_order(source, 5, UNPACKED, 4, shard=(i, 2)) for i in (0, 1)]
    found = [[batch["encoder_input_tokens"][:, 0].tolist() for batch in shard] for shard in shards]
    assert found == [[[0, 1], []], [[2, 3], [4]]]


@pytest.mark.parametrize("steps", [0, 1, 9])
def test_a_position_is_small_though_batches_were_read_ahead(tokenized, steps):
    source = tokenized(tiny_text.pairs(50))

    def feed():
        return Feed(EpochReader(TrainBatches(source, PACKED, 4)), toy.mesh().placement)

    def take(running):
        batch = running.peek()
        running.advance()
        return batch["encoder_input_tokens"].tolist()

    unbroken = feed()
    unbroken.start(steps + 12)
    for _ in range(steps):
        take(unbroken)
    unbroken.peek()
    stored = json.dumps(unbroken.get_position())
    assert len(stored) < 200
    resumed = feed()
    resumed.resume(steps, json.loads(stored))
    resumed.start(steps + 12)
    assert [take(resumed) for _ in range(12)] == [take(unbroken) for _ in range(12)]


def test_a_position_in_other_data_or_another_order_is_refused(tokenized):
    pairs = tiny_text.pairs(50)
    state = TrainBatches(tokenized(pairs), PACKED, 4).get_state()
    edited = TrainBatches(tokenized([*pairs[:-1], ("cat", "dog")]), PACKED, 4)
    for other in (edited, TrainBatches(tokenized(pairs), PACKED, 4, seed=1)):
        with pytest.raises(ValueError, match="has changed"):
            other.set_state(state)


def test_epochs_do_not_go_on_in_other_data(tokenized):
    def feed(count):
        batches = TrainBatches(tokenized(tiny_text.pairs(count)), PACKED, 4)
        return Feed(EpochReader(batches, epochs=1), toy.mesh().placement)

    with pytest.raises(ValueError, match="would skip examples that it has never read"):
        feed(51).resume(1, feed(50).get_position())


def test_default_lengths_and_the_count_of_cut_examples(tokenized, caplog):
    source = tokenized([("1 " * 29, "1"), *[("1 " * 9, "1 1 1")] * 3], Numbers())
    counts = count_lengths(source.lengths())
    assert training_lengths(counts) == {"inputs": 32, "targets": 8}  # Two mean examples a row.
    assert training_lengths(counts, {"inputs": 20}) == {"inputs": 20, "targets": 8}
    with caplog.at_level("INFO", "t5x_metrics"):
        report_truncation(counts, {"inputs": 30, "targets": 3}, "validation", "dev")
    assert caplog.messages == [
        "0 of 4 inputs in the validation data of 'dev' are cut.",
        "3 of 4 targets in the validation data of 'dev' are cut to 3 tokens, by "
        "TASK_FEATURE_LENGTHS; the longest has 4.",
    ]


@pytest.mark.parametrize("layout", [PACKED, UNPACKED])
def test_the_batches_of_epochs_are_counted(tokenized, layout):
    batches = TrainBatches(tokenized(tiny_text.pairs(51)), layout, 4)
    assert batches.count_batches(3) == len(list(batches.for_epochs(3)))
