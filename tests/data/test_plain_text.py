"""Documents as a decoder's pieces, and under span corruption."""

import itertools

import numpy as np
import pytest

from t5x_metrics._src.data.batches import TrainBatches
from t5x_metrics._src.data.decoder_only import Pieces
from t5x_metrics._src.data.encoder_decoder import for_span_corruption
from t5x_metrics._src.data.source import lengths_of
from t5x_metrics._src.models.checkpoints import open_vocabulary
from tests import tiny_text

DOCUMENTS = [("", text) for text, _ in tiny_text.pairs(300)] + [("", "")] * 2 + [("", "red " * 400)]


def corrupted(source, vocabulary=None, vocab_size=48, **limits):
    chosen = vocabulary or tiny_text.vocabulary()
    return for_span_corruption(source, limits, chosen, vocab_size, seed=0)


def test_each_token_of_a_document_is_a_target_once_after_the_token_before_it(tokenized):
    source = tokenized([*DOCUMENTS, ("red cat", "blue " * 20)])
    pieces = Pieces(source, lengths_of(source), 7)
    *examples, whole = (pieces[number] for number in range(len(pieces)))
    assert max(len(each.targets) for each in examples) == 7
    assert len(whole.targets) > 7  # It has an input, and so is no document.

    def steps(texts):
        return [step for text in texts for step in itertools.pairwise([*text[0], *text[1]])]

    assert steps(examples) == steps(source[number] for number in range(len(DOCUMENTS)))
    assert lengths_of(pieces).tolist() == [[len(e[0]), len(e[1])] for e in [*examples, whole]]


def test_the_spans_put_back_give_the_text(tokenized):
    source = tokenized(DOCUMENTS)
    examples, layout = corrupted(source, inputs=64)
    restored, hidden = [], 0
    for number, lengths in enumerate(lengths_of(examples)):
        inputs, targets, *_ = examples[number]
        assert [len(inputs), len(targets)] == lengths.tolist()
        assert (inputs[-1], targets[-1]) == (1, 1)
        starts = np.flatnonzero(targets >= 30)
        assert targets[starts].tolist() == list(range(47, 47 - len(starts), -1))
        spans = {span[0]: span[1:] for span in np.split(targets[:-1], starts[1:])}
        restored += [token for each in inputs[:-1] for token in spans.get(each, [each])]
        hidden += sum(map(len, spans.values()))
    assert restored == [token for n in range(len(source)) for token in source[n].targets[:-1]]
    assert hidden / len(restored) == pytest.approx(0.15, abs=0.01)
    assert lengths_of(examples)[0].tolist() == list(layout.lengths.values())


def test_each_epoch_hides_other_spans_and_a_restart_the_same(tokenized):
    examples, layout = corrupted(tokenized(DOCUMENTS), inputs=64)
    batches, again = (TrainBatches(examples, layout, len(examples)) for _ in range(2))
    first = next(batches)["decoder_target_tokens"]
    again.set_state(batches.get_state())
    second = next(batches)["decoder_target_tokens"]
    assert not {row.tobytes() for row in first} & {row.tobytes() for row in second}
    np.testing.assert_array_equal(next(again)["decoder_target_tokens"], second)


@pytest.mark.online
def test_t5s_vocabulary_gives_t5s_lengths_and_sentinels(tokenized):
    vocabulary = open_vocabulary("google-t5/t5-small")
    examples, layout = corrupted(tokenized(DOCUMENTS, vocabulary), vocabulary, 32128)
    assert layout.lengths == {"inputs": 512, "targets": 114}  # As in T5X's pretraining configs.
    assert examples[0].targets[0] == 32099


def test_what_span_corruption_lacks_is_named(tokenized):
    source = tokenized(DOCUMENTS)
    with pytest.raises(ValueError, match="`vocab_size` of 58 or more"):
        corrupted(source)
    with pytest.raises(ValueError, match="makes targets of 14"):
        corrupted(source, inputs=64, targets=8)
