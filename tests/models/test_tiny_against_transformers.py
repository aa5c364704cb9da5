"""Unusual configs and vocabularies, on models that need no download."""

import functools
import io
import json

import jax
import numpy as np
import pytest
import sentencepiece

from t5x_metrics import models
from t5x_metrics._src.models.checkpoints import open_vocabulary
from tests import tiny_text
from tests.peers import import_peer

pytestmark = pytest.mark.slow
transformers, torch = import_peer("transformers"), import_peer("torch")


def edit_config(folder, keys):
    config = json.loads((folder / "config.json").read_text())
    del config["dense_act_fn"], config["is_gated_act"]
    (folder / "config.json").write_text(json.dumps(config | keys))


@pytest.mark.parametrize(
    "keys",
    [
        {"dense_act_fn": "silu"},
        {"dense_act_fn": "gelu"},
        {"feed_forward_proj": "relu", "is_gated_act": True},
    ],
)
def test_a_key_that_transformers_obeys_is_obeyed_and_exported(tmp_path, keys):
    folder = tiny_text.write_checkpoint(tmp_path / "model")
    edit_config(folder, keys)
    models.export(folder, tmp_path / "exported")
    tokens = np.array([[5, 6, 7, 1]])
    batch = {
        "encoder_input_tokens": tokens,
        "decoder_input_tokens": np.array([[0, 5, 6, 7]]),
        "decoder_target_tokens": tokens,
    }
    model = models.T5Model(models.load_config(folder))
    ours = jax.jit(model.score_batch)(models.load_variables(folder)["params"], batch)
    for path in (folder, tmp_path / "exported"):
        theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(path)
        loss = theirs(torch.tensor(tokens), labels=torch.tensor(tokens)).loss
        assert ours[0] == pytest.approx(-4 * loss.item(), rel=2e-6)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model_type": "bpe"},
        {"byte_fallback": True, "vocab_size": 286},
        {"model_type": "bpe", "byte_fallback": True, "vocab_size": 300},
        {"add_dummy_prefix": False, "normalization_rule_name": "identity"},
        {"pad_id": 2, "unk_id": 0},
    ],
    ids=str,
)
def test_an_exported_vocabulary_gives_the_ids_of_training(tmp_path, options):
    texts = [text for text, _ in tiny_text.pairs(200)]
    model = io.BytesIO()
    usual = {"vocab_size": 30, "pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(texts), model_writer=model, minloglevel=2, **usual | options
    )
    folder = tiny_text.write_checkpoint(tmp_path / "model")
    (folder / "spiece.model").write_bytes(model.getvalue())
    models.export(folder, tmp_path / "exported")
    texts += ["  grüne  cats ", "dog 🙂 now", "redder"]
    trained = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "exported")
    assert theirs(texts)["input_ids"] == trained.encode(texts, add_eos=True)
    assert theirs.decode(theirs(texts[0])["input_ids"], skip_special_tokens=True) == texts[0]
    assert open_vocabulary(tmp_path / "exported").encode_batch(texts) == trained.encode(texts)


def test_t5_obeys_the_decoding_of_a_config_json_from_before_generation_configs(tmp_path):
    folder = tiny_text.write_checkpoint(tmp_path / "model")
    keys = {"repetition_penalty": 1.3, "no_repeat_ngram_size": 2, "min_length": 5}
    theirs = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    edit_config(folder, keys)
    inputs = np.random.default_rng(0).integers(2, 30, (4, 6))
    generate = functools.partial(theirs.generate, torch.tensor(inputs), max_new_tokens=12)
    batch = {"encoder_input_tokens": inputs, "decoder_input_tokens": np.zeros((4, 12), int)}
    model = models.T5Model(models.load_config(folder))
    ours = jax.jit(model.predict_batch)(models.load_variables(folder)["params"], batch)
    assert ours.tolist() == generate(**keys)[:, 1:].tolist() != generate()[:, 1:].tolist()


def test_a_vocabulary_that_cannot_be_converted_is_refused(tmp_path):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for text, _ in tiny_text.pairs(200)),
        model_writer=model,
        vocab_size=30,
        minloglevel=2,
        treat_whitespace_as_suffix=True,
    )
    folder = tiny_text.write_checkpoint(tmp_path / "model")
    (folder / "spiece.model").write_bytes(model.getvalue())
    with pytest.raises(ValueError, match="transformers would tokenise"):
        models.export(folder, tmp_path / "exported")
    assert not (tmp_path / "exported").exists()
