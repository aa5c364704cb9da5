"""Invented text, vocabularies that are trained on it, and a tiny T5 in Hugging Face's format."""

import functools
import io
import json
import random

import numpy as np
import safetensors.numpy
import sentencepiece
import tokenizers

from t5x_metrics import models
from t5x_metrics._src.data.encoders import Apart
from t5x_metrics._src.data.files.pairs import Pair
from t5x_metrics._src.data.files.tables import Place
from t5x_metrics._src.data.tokenized import Tokenized, write_tokenized
from t5x_metrics._src.data.tokenizers import SentencePiece
from t5x_metrics._src.models.families import T5_FAMILY
from tests.models.test_t5 import params_of

WORDS = "red green blue cat dog bird runs sleeps sings here there now".split()  # noqa: SIM905
CONFIG = models.T5Config(48, 16, 2, 4, 24, num_encoder_layers=1, num_decoder_layers=1)


def pairs(count, seed=0):
    """Inputs of 1 to 12 words. A target is its input's last words."""
    draw = random.Random(seed)
    inputs = [draw.choices(WORDS, k=draw.randint(1, 12)) for _ in range(count)]
    return [(" ".join(words), " ".join(words[-draw.randint(1, 3) :])) for words in inputs]


def write_csv(path, rows):
    path.write_text("inputs,targets\n" + "".join(f"{a},{b}\n" for a, b in rows))
    return path


@functools.cache
def sentence_piece_model(pad_id=0, unk_id=2):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for text, _ in pairs(200)),
        model_writer=model,
        vocab_size=30,
        pad_id=pad_id,
        unk_id=unk_id,
        eos_id=1,
        bos_id=-1,
        minloglevel=2,
    )
    return model.getvalue()


def vocabulary():
    return SentencePiece(sentence_piece_model())


def write_tokenizer_json(folder, tokens=("<pad>", "</s>", "<unk>", *WORDS)):
    """One token a word, numbered in the order of `tokens`."""
    ids = {token: number for number, token in enumerate(tokens)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(ids, "<unk>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>", "pad_token": "<pad>", "unk_token": "<unk>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder / "tokenizer.json"


def write_checkpoint(folder, params=None):
    """Random weights, and the SentencePiece model."""
    folder.mkdir()
    tensors = T5_FAMILY.tensors_from_params(params or params_of(CONFIG), CONFIG)
    safetensors.numpy.save_file(
        {name: np.asarray(x) for name, x in tensors.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(T5_FAMILY.write_config(CONFIG)))
    (folder / "spiece.model").write_bytes(sentence_piece_model())
    return folder


def tokenized(path, texts, with_vocabulary=None):
    """Writes pairs of texts as the cache of tokens does, and opens them."""
    encoder = Apart(with_vocabulary or vocabulary())
    placed = [Pair(*pair, Place(0, number)) for number, pair in enumerate(texts, 1)]
    parts = (placed[start : start + 1024] for start in range(0, len(placed), 1024))
    write_tokenized(path, (list(zip(part, encoder.encode(part), strict=True)) for part in parts))
    return Tokenized(path)
