import json

import numpy as np
import pytest
import seqio
import tensorflow as tf

from t5x_metrics import tasks
from t5x_metrics._src.data.encoders import Apart
from t5x_metrics._src.data.files.pairs import PairReader
from t5x_metrics._src.data.files.tables import Table
from t5x_metrics._src.data.tokenized import Reading, tokenize
from t5x_metrics._src.interop.seqio.vocabulary import from_seqio
from t5x_metrics._src.models.checkpoints import open_vocabulary
from tests import tiny_text


def test_sentence_piece_encodes_and_decodes_as_seqio_does(tmp_path):
    (tmp_path / "own.model").write_bytes(tiny_text.sentence_piece_model())
    theirs = seqio.SentencePieceVocabulary(str(tmp_path / "own.model"), extra_ids=3)
    ours = from_seqio(theirs)
    texts = [text for text, _ in tiny_text.pairs(50)] + ["", " é ", "cat <extra_id_2> dog"]
    assert ours.encode_batch(texts) == [theirs.encode(text) for text in texts]
    for ids in np.random.default_rng(0).integers(0, 40, (200, 6)).tolist():  # Some beyond its end.
        assert ours.decode(ids) == theirs.decode(ids)
    assert (ours.vocab_size, ours.extra_ids, ours.eos_id) == (33, 3, 1)
    assert ours.encode("cat<extra_id_0><extra_id_7>") == [
        *theirs.encode("cat"),
        32,
        *theirs.encode("<extra_id_7>"),
    ]
    assert ours.without_sentinels() == tiny_text.sentence_piece_model()


def test_tokenizer_json_alone_and_as_a_seqio_vocabulary(tmp_path):
    tiny_text.write_tokenizer_json(tmp_path)
    ours, adapted = open_vocabulary(tmp_path), tasks.load_vocabulary(tmp_path / "tokenizer.json")
    assert isinstance(adapted, seqio.Vocabulary)
    assert ours.encode("red zebra cat") == adapted.encode("red zebra cat") == [3, 2, 6]
    assert ours.decode([0, 3, 6, 1, 7]) == adapted.decode([0, 3, 6, 1, 7]) == "red cat"
    assert adapted.decode_tf(tf.constant([[3, 6, 1], [7, 1, 3]])).numpy().tolist() == [
        b"red cat",
        b"dog",
    ]
    file = tiny_text.write_csv(tmp_path / "a.csv", [("red cat", "dog")])
    batch = next(
        tasks.train_batches(tasks.file_task(adapted, train_file=file), None, 4, pack=False)
    )
    assert batch["encoder_input_tokens"][0, :4].tolist() == [3, 6, 1, 0]


def test_the_truncation_and_padding_that_a_file_keeps_are_ignored(tmp_path):
    import tokenizers

    path = tiny_text.write_tokenizer_json(tmp_path)
    tokenizer = tokenizers.Tokenizer.from_file(str(path))
    tokenizer.enable_truncation(2)
    tokenizer.enable_padding(length=8)
    tokenizer.save(str(path))
    assert open_vocabulary(path).encode("red green blue") == [3, 4, 5]


def test_vocabularies_that_cannot_be_used(tmp_path):
    path = tiny_text.write_tokenizer_json(tmp_path, ["red", "</s>", "<unk>", "<pad>"])
    file = tiny_text.write_csv(tmp_path / "a.csv", [("red", "red")])
    with pytest.raises(ValueError, match="seqio takes 0 for padding"):  # Except to a decoder.
        tasks.train_batches(tasks.file_task(tasks.load_vocabulary(path), train_file=file), None, 4)
    (tmp_path / "own.model").write_bytes(tiny_text.sentence_piece_model(pad_id=2, unk_id=0))
    with pytest.raises(ValueError, match="--pad_id=0"):
        tasks.load_vocabulary(tmp_path / "own.model")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({}))
    table = Table(file)
    with pytest.raises(ValueError, match="no EOS token"):
        tokenize(Reading(table, PairReader("{inputs}", "{targets}"), Apart(open_vocabulary(path))))
    for file in (path, tmp_path / "own.model"):
        file.write_bytes(file.read_bytes()[:50])
        with pytest.raises(ValueError, match=f"{file.name} .* again"):
            open_vocabulary(file)


def test_a_subclass_of_seqios_vocabulary_is_used_as_it_is(tmp_path):
    class Shouting(seqio.SentencePieceVocabulary):
        def _decode(self, ids):
            return super()._decode(ids).upper()

    (tmp_path / "own.model").write_bytes(tiny_text.sentence_piece_model())
    vocabulary = from_seqio(Shouting(str(tmp_path / "own.model")))
    assert vocabulary.decode(vocabulary.encode("red cat")) == "RED CAT"
